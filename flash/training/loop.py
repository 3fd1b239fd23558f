"""The run, from the first evaluation to the adapter. Every algorithm and backend is driven here."""

import json
import math
import shutil
import time

from flash.models.adapter_spec import CONFIG_FILE, WEIGHTS_FILE
from flash.runs import jsonl
from flash.runs.directory import FORMAT, RunDirectory, whole_folder
from flash.runs.events import Events
from flash.runs.guards import Guards
from flash.runs.jsonl import Record
from flash.training.algorithms import StartBackend, Steps, assemble
from flash.training.backend import Trainer
from flash.training.job import Job
from flash.training.schedule import is_due, learning_rate


def train(job: Job, start_backend: StartBackend, events: Events) -> None:
    config, guards = job.config.train, Guards(events)
    with assemble(job, start_backend, guards) as (algorithm, trainer):
        _evaluate(job, algorithm, 0, events, guards)
        for step in range(1, job.steps + 1):
            events.phase("training")
            started, rate = time.perf_counter(), learning_rate(config, step, job.steps)
            line = {"step": step, **algorithm.step(step, rate), "learning_rate": rate}
            guards.check_step(_log(job, line | {"step_seconds": time.perf_counter() - started}))
            if is_due(step, config.save_every, job.steps):
                _save_checkpoint(job, trainer, step)
            if is_due(step, config.eval_every, job.steps):
                _evaluate(job, algorithm, step, events, guards)
    guards.check_learnt()


def publish_adapter(run: RunDirectory, step: int) -> None:
    with whole_folder(run.adapter) as folder:
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            shutil.copyfile(run.checkpoint(step) / name, folder / name)


def _evaluate(job: Job, algorithm: Steps, step: int, events: Events, guards: Guards) -> None:
    if job.data.eval is None:
        return
    events.phase("evaluating")
    measured = algorithm.evaluate(step)
    line = {"step": step} | {f"eval_{name}": value for name, value in measured.items()}
    guards.check_evaluation(_log(job, line))


def _save_checkpoint(job: Job, trainer: Trainer, step: int) -> None:
    with whole_folder(job.run.checkpoint(step)) as folder:
        trainer.save(folder)
        (folder / "state.json").write_text(json.dumps({"format": FORMAT, "step": step}) + "\n")


def _log(job: Job, line: Record) -> Record:
    # JSON has no NaN.
    line = {key: None if v is None or not math.isfinite(v) else v for key, v in line.items()}
    jsonl.append(job.run.metrics_file, [line])
    return line

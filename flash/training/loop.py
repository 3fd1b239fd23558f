"""The run, from the first evaluation to the adapter. Both backends are driven from here."""

import json
import math
import shutil
import time
from collections.abc import Callable

from flash.data.chat import Chat
from flash.environments.pool import RewardPool
from flash.models.adapter_spec import CONFIG_FILE, WEIGHTS_FILE
from flash.models.files import load_tokenizer
from flash.runs import jsonl
from flash.runs.directory import FORMAT, RunDirectory, whole_folder
from flash.runs.events import Events
from flash.runs.guards import Guards
from flash.runs.jsonl import Record
from flash.training.backend import Backend
from flash.training.grpo import Grpo
from flash.training.job import Job
from flash.training.rollouts import Roller
from flash.training.schedule import is_due, learning_rate


def train(job: Job, start_backend: Callable[[Chat], Backend], events: Events) -> None:
    config, guards = job.config, Guards(events)
    assert config.environment
    workers = job.plan["agent_loop_workers"]
    with RewardPool(config.environment, workers, config.reward.timeout_seconds) as rewards:
        tokenizer = load_tokenizer(job.model_folder, config.trust_remote_code)
        chat = Chat(tokenizer, config.data.chat_template_kwargs)
        backend = start_backend(chat)
        algorithm = Grpo(job, backend, Roller(backend, chat, rewards), guards)
        _evaluate(job, algorithm, 0, events)
        for step in range(1, job.steps + 1):
            events.phase("training")
            started, rate = time.perf_counter(), learning_rate(config.train, step, job.steps)
            line = {"step": step, **algorithm.step(step, rate), "learning_rate": rate}
            guards.check_step(_log(job, line | {"step_seconds": time.perf_counter() - started}))
            if is_due(step, config.train.save_every, job.steps):
                _save_checkpoint(job, backend, step)
            if is_due(step, config.train.eval_every, job.steps):
                _evaluate(job, algorithm, step, events)
    guards.check_learnt()


def publish_adapter(run: RunDirectory, step: int) -> None:
    with whole_folder(run.adapter) as folder:
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            shutil.copyfile(run.checkpoint(step) / name, folder / name)


def _evaluate(job: Job, algorithm: Grpo, step: int, events: Events) -> None:
    if job.data.eval is None:
        return
    events.phase("evaluating")
    store = job.data.eval.examples
    measured = algorithm.evaluate(store.take(range(len(store))), step)
    _log(job, {"step": step} | {f"eval_{name}": value for name, value in measured.items()})


def _save_checkpoint(job: Job, backend: Backend, step: int) -> None:
    with whole_folder(job.run.checkpoint(step)) as folder:
        backend.save(folder)
        (folder / "state.json").write_text(json.dumps({"format": FORMAT, "step": step}) + "\n")


def _log(job: Job, line: Record) -> Record:
    # JSON has no NaN.
    line = {key: None if v is None or not math.isfinite(v) else v for key, v in line.items()}
    jsonl.append(job.run.metrics_file, [line])
    return line

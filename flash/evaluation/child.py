"""An evaluation's process. It starts the backend that training would, and updates nothing."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flash.data.chat import Chat
from flash.evaluation.scorers import make_scorer
from flash.evaluation.trial import Trial, results_file
from flash.models.adapter_spec import WEIGHTS_FILE
from flash.models.tokenizer import load_chat
from flash.runs import jsonl
from flash.runs.events import EVENTS_VARIABLE, Events
from flash.runs.job import Job
from flash.trainer.interface import Trainer
from flash.training.child import run_supervised
from flash.training.handover import await_job

PRELOADS = {
    "embedded": ["flash.backends.embedded.backend"],
    "verl": ["flash.backends.verl.child.single_process", "flash.engines.vllm.in_process"],
}
FEWEST_ROWS_AT_ONCE = 16


def work(job: Job, events: Events) -> None:
    trial, chat = Trial.load(job.scratch), load_chat(job.model_folder, job.config)
    rows = range(len(trial.examples))
    # Not from the plan, so that the seeds are the same on any machine.
    at_once = max(FEWEST_ROWS_AT_ONCE, job.config.rollout.group_size // trial.samples)
    with ExitStack() as stack:
        backend = _start_backend(job, events, chat)
        score = make_scorer(job, trial, backend, chat, stack)
        for side in ("adapter", "baseline"):
            if side == "baseline":
                _swap_adapter(backend, trial.baseline, job.scratch / "swapped")
            for first in rows[::at_once]:
                events.phase(f"scoring the {side}: {first:,} of {len(rows):,} rows done")
                examples = trial.examples.take(rows[first : first + at_once])
                jsonl.append(results_file(job.scratch, side), score(examples, first))


def _start_backend(job: Job, events: Events, chat: Chat) -> Any:
    events.phase("loading the model")
    if job.plan.backend == "embedded":
        from flash.backends.embedded.backend import EmbeddedBackend

        return EmbeddedBackend(job, chat)
    os.environ[EVENTS_VARIABLE] = str(job.run.events_file)
    from flash.backends.verl.child.__main__ import start_colocated

    return start_colocated(job, events, chat)


def _swap_adapter(backend: Trainer, adapter: Path | None, folder: Path) -> None:
    """By way of a checkpoint, as a resume does. An adapter of zeros is the base model."""
    from safetensors.torch import load_file, save_file

    folder.mkdir()
    backend.save(folder)
    if adapter:
        shutil.copyfile(adapter / WEIGHTS_FILE, folder / WEIGHTS_FILE)
    else:
        zeros = {name: 0 * weight for name, weight in load_file(folder / WEIGHTS_FILE).items()}
        save_file(zeros, folder / WEIGHTS_FILE)
    backend.load(folder)


if __name__ == "__main__":
    job = await_job(sys.argv[1], PRELOADS[sys.argv[2]])
    run_supervised(lambda events: work(job, events), job.run)

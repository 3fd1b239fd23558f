"""Starts a job's backend in this process, for work other than a child's own run."""

import os
from typing import Protocol

from flash.data.chat import Chat
from flash.rollouts.turns import StreamingSampler
from flash.runs.events import EVENTS_VARIABLE, Events
from flash.runs.job import Job
from flash.teachers.scoring import Teacher
from flash.trainer.interface import Trainer

PRELOADS = {
    "embedded": ["flash.backends.embedded.backend"],
    "verl": ["flash.backends.verl.child.single_process", "flash.engines.vllm.in_process"],
}


class Backend(Trainer, StreamingSampler, Teacher, Protocol):
    """What either backend is, for an algorithm that has a local teacher."""


def start_backend(job: Job, events: Events, chat: Chat) -> Backend:
    events.phase("loading the model")
    if job.plan.backend == "embedded":
        from flash.backends.embedded.backend import EmbeddedBackend

        return EmbeddedBackend(job, chat)
    os.environ[EVENTS_VARIABLE] = str(job.run.events_file)
    from flash.backends.verl.child.__main__ import start_colocated

    return start_colocated(job, events, chat)


def start_trainer(job: Job, events: Events, chat: Chat) -> Trainer:
    """As a run would. On verl, an algorithm that samples nothing gets no engine."""
    if job.plan.backend == "embedded" or job.algorithm_spec.generates:
        return start_backend(job, events, chat)
    from flash.backends.verl.child.__main__ import start_sft

    return start_sft(job, events)

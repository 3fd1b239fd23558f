"""Puts an algorithm together from a job and a backend."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from flash.algorithms.grpo import Grpo
from flash.algorithms.opd import Opd
from flash.algorithms.sft import Sft
from flash.data.chat import Chat
from flash.engines.interface import Sampler
from flash.models.tokenizer import load_chat
from flash.rollouts.collectors import open_collector, open_pools
from flash.rollouts.feed import RolloutFeed
from flash.runs.guards import Guards
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.teachers.endpoint import connect_teacher
from flash.teachers.scoring import Teacher
from flash.trainer.interface import Trainer

StartBackend = Callable[[Chat], Any]
"""Gives an SftBackend for SFT, and otherwise a RolloutBackend."""


class Steps(Protocol):
    def step(self, step: int, learning_rate: float) -> Record: ...

    def evaluate(self, step: int) -> Record: ...


@contextmanager
def assemble(job: Job, start: StartBackend, guards: Guards) -> Iterator[tuple[Steps, Trainer]]:
    with ExitStack() as stack:
        # First, so that the user's code loads while the backend starts.
        pools = stack.enter_context(open_pools(job))
        chat = load_chat(job.model_folder, job.config)
        backend = start(chat)
        if job.algorithm == "sft":
            yield Sft(job, backend), backend
            return
        collector = stack.enter_context(open_collector(job, backend, chat, pools))
        feed = RolloutFeed(job, collector, guards)
        if job.algorithm == "grpo":
            yield Grpo(job, backend, feed), backend
        else:
            yield _opd(job, backend, feed, chat, stack), backend


def _opd(
    job: Job, backend: "RolloutBackend", feed: RolloutFeed, chat: Chat, stack: ExitStack
) -> Opd:
    config, spec = job.config, job.teacher
    assert spec
    translator = spec.translator(chat, job.end_tokens, load_chat(spec.folder, config))
    if spec.shape:
        return Opd(job, backend, feed, backend, translator)
    endpoint = stack.enter_context(connect_teacher(config.teacher))
    endpoint.on_answer = Heartbeat(job.run).again
    return Opd(job, backend, feed, endpoint, translator)


class RolloutBackend(Sampler, Trainer, Teacher, Protocol):
    """It is a Teacher only if the job has a local one."""

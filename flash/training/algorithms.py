"""Puts an algorithm together from a job and a backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

from flash.config.schema import TeacherConfig
from flash.data.chat import Chat
from flash.environments.pools import Pools, start_pools
from flash.models.tokenizer import load_chat
from flash.runs.guards import Guards
from flash.runs.jsonl import Record
from flash.runs.pulse import Pulse
from flash.teachers.endpoint import EndpointTeacher
from flash.training.backend import RolloutBackend, Sampler, Trainer
from flash.training.feed import RolloutFeed
from flash.training.grpo import Grpo
from flash.training.job import Job
from flash.training.opd import Opd
from flash.training.player import Player
from flash.training.rollouts import Roller
from flash.training.sft import Sft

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
        roller = stack.enter_context(open_roller(job, backend, chat, pools))
        feed = RolloutFeed(job, roller, guards)
        if job.algorithm == "grpo":
            yield Grpo(job, backend, feed), backend
        else:
            yield _opd(job, backend, feed, chat, stack), backend


def open_pools(job: Job) -> AbstractContextManager[Pools]:
    """A plan for SFT has no workers, and SFT no pools."""
    workers = 0 if job.algorithm == "sft" else job.plan["agent_loop_workers"]
    return start_pools(job.algorithm, job.config, workers, redacts_output=False)


def open_roller(
    job: Job, backend: Sampler, chat: Chat, pools: Pools
) -> AbstractContextManager[Roller | Player]:
    """Single turns in step with training go in whole batches, which is faster and repeatable."""
    limits, pulse = job.config.rollout, Pulse(job.run)
    if pools.environments or limits.run_ahead:
        return Player(
            backend, chat, job.end_tokens, limits, pools.environments, pools.rewards, pulse
        )
    return nullcontext(Roller(backend, chat, pools.rewards, limits.max_retries, pulse))


def connect_teacher(config: TeacherConfig) -> EndpointTeacher:
    assert config.url and config.model
    limits = (config.max_concurrency, config.timeout_seconds, config.max_retries)
    return EndpointTeacher(config.url, config.model, config.api_key_env, *limits)


def _opd(job: Job, backend: RolloutBackend, feed: RolloutFeed, chat: Chat, stack: ExitStack) -> Opd:
    config, spec = job.config, job.teacher
    assert spec
    translator = spec.translator(chat, job.end_tokens, load_chat(spec.folder, config))
    if spec.shape:
        return Opd(job, backend, feed, backend, translator)
    endpoint = stack.enter_context(connect_teacher(config.teacher))
    endpoint.on_answer = Pulse(job.run).again
    return Opd(job, backend, feed, endpoint, translator)

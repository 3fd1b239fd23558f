"""Puts an algorithm together from a job and a backend."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from flash.config.rules import reward_of
from flash.config.schema import TeacherConfig
from flash.data.chat import Chat
from flash.environments.pool import RewardPool
from flash.models.tokenizer import load_chat
from flash.runs.guards import Guards
from flash.runs.jsonl import Record
from flash.runs.pulse import Pulse
from flash.teachers.endpoint import EndpointTeacher
from flash.training.backend import RolloutBackend, Trainer
from flash.training.feed import RolloutFeed
from flash.training.grpo import Grpo
from flash.training.job import Job
from flash.training.opd import Opd
from flash.training.rollouts import Roller
from flash.training.sft import Sft

StartBackend = Callable[[Chat], Any]
"""Gives an SftBackend for SFT, and otherwise a RolloutBackend."""


class Steps(Protocol):
    def step(self, step: int, learning_rate: float) -> Record: ...

    def evaluate(self, step: int) -> Record: ...


@contextmanager
def assemble(job: Job, start: StartBackend, guards: Guards) -> Iterator[tuple[Steps, Trainer]]:
    config = job.config
    with ExitStack() as stack:
        rewards = None
        if spec := reward_of(job.algorithm, config):
            # First, so that the reward loads while the backend starts.
            workers, timeout = job.plan["agent_loop_workers"], config.reward.timeout_seconds
            rewards = stack.enter_context(RewardPool(spec, workers, timeout, redacts_output=False))
        chat = load_chat(job.model_folder, config)
        backend = start(chat)
        if job.algorithm == "sft":
            yield Sft(job, backend), backend
            return
        roller = Roller(backend, chat, rewards, config.rollout.max_retries, Pulse(job.run))
        feed = RolloutFeed(job, roller, guards)
        if job.algorithm == "grpo":
            yield Grpo(job, backend, feed), backend
        else:
            yield _opd(job, backend, feed, chat, stack), backend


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

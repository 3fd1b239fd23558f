"""Scores rows with whichever adapter a backend holds."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flash.adapters.evaluation.trial import Trial
from flash.config.rules import reward_of
from flash.data.chat import Chat
from flash.data.prompts import message_text
from flash.data.store import Example
from flash.environments.pool import RewardPool
from flash.errors import RunError
from flash.models.tokenizer import load_chat
from flash.runs.jsonl import Record
from flash.runs.pulse import Pulse
from flash.teachers.scoring import Teacher
from flash.teachers.translation import Translator
from flash.training.algorithms import connect_teacher
from flash.training.backend import Sampler, Sampling, SftBackend
from flash.training.job import Job
from flash.training.rollouts import Roller, Rollout
from flash.training.sft import sft_batch

Scorer = Callable[[list[Example], int], list[Record]]
"""Takes examples and the number of the first, which seeds them. Gives each one's `samples`."""


def make_roller(job: Job, trial: Trial, sampler: Sampler, chat: Chat, stack: ExitStack) -> Roller:
    config, rewards = job.config, None
    if spec := reward_of(job.algorithm, config):
        limits = (job.plan["agent_loop_workers"], config.reward.timeout_seconds)
        rewards = stack.enter_context(RewardPool(spec, *limits, redacts_output=False))
        rewards.progress = trial.progress
    return Roller(sampler, chat, rewards, config.rollout.max_retries, Pulse(job.run))


def make_scorer(job: Job, trial: Trial, backend: Any, chat: Chat, stack: ExitStack) -> Scorer:
    if trial.measure == "loss":
        return lambda examples, _: [_loss(backend, chat, example) for example in examples]
    roller, rate = make_roller(job, trial, backend, chat, stack), _rewards
    sampling = Sampling.of(job.config.rollout, job.end_tokens)
    sampling = replace(sampling, temperature=trial.temperature)
    if spec := job.teacher:
        translator = spec.translator(chat, job.end_tokens, load_chat(spec.folder, job.config))
        teacher = (
            backend if spec.shape else stack.enter_context(connect_teacher(job.config.teacher))
        )
        rate = partial(_divergences, teacher, translator)

    def score(examples: list[Example], first: int) -> list[Record]:
        seeded = sampling.reseeded(job.config.train.seed, "evaluation", first)
        rollouts = roller.roll(examples, trial.samples, seeded)
        if not all(math.isfinite(sum(one.generated.logprobs)) for one in rollouts.flat):
            raise RunError("The model's probabilities are not finite. Try an earlier checkpoint.")
        values = iter(rate(rollouts.flat))
        return [
            {
                "row": example.place,
                "prompt": message_text(example.messages[-1]),
                "samples": [_sample(rollout, next(values)) for rollout in group],
            }
            for example, group in zip(examples, rollouts.groups, strict=True)
        ]

    return score


def _sample(rollout: Rollout, value: float | None) -> Record:
    own = {k: v for k, v in rollout.as_json().items() if k not in ("row", "prompt", "reward")}
    return {"value": value, **own}


def _rewards(rollouts: list[Rollout]) -> list[float | None]:
    return [rollout.score.value for rollout in rollouts]


def _divergences(
    teacher: Teacher, translator: Translator, rollouts: list[Rollout]
) -> list[float | None]:
    """Each completion's reverse KL per token, as OPD estimates it."""
    asked = {
        index: translation
        for index, one in enumerate(rollouts)
        if (
            translation := translator.translate(
                one.example.tokens, one.example.messages, one.example.tools, one.generated.tokens
            )
        )
    }
    answers = teacher.score([each.request for each in asked.values()], 0) if asked else []
    values: list[float | None] = [None] * len(rollouts)
    for (index, translation), scored in zip(asked.items(), answers, strict=True):
        if scored is not None and len((signal := translation.signal(scored)).span_logprobs):
            own = np.array(rollouts[index].generated.logprobs)[signal.spans >= 0]
            values[index] = float(own.sum() - signal.span_logprobs.sum(dtype=float)) / len(own)
    return values


def _loss(backend: SftBackend, chat: Chat, example: Example) -> Record:
    loss = backend.measure(sft_batch([example]))["loss"]
    if not math.isfinite(loss):
        raise RunError(f"The loss on {example.place} is not finite. Try an earlier checkpoint.")
    answer = "\n".join(chat.decode(example.tokens[start:end]) for start, end in example.trained)
    return {
        "row": example.place,
        "prompt": chat.decode(example.tokens[: example.trained[0][0]]),
        "samples": [{"value": loss, "completion": answer, "tokens": example.trained_tokens}],
    }

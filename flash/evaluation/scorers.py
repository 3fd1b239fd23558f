"""Scores rows with whichever adapter a backend holds."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from flash.algorithms.sft import sft_batch
from flash.algorithms.teaching import ask_teacher, divergence
from flash.data.chat import Chat
from flash.data.prompts import message_text
from flash.data.store import Example
from flash.engines.interface import Sampling
from flash.errors import RunError
from flash.evaluation.trial import Trial
from flash.models.tokenizer import load_chat
from flash.rollouts.collectors import open_collector, open_pools
from flash.rollouts.scored import Rollout
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.teachers.endpoint import connect_teacher
from flash.teachers.scoring import Teacher
from flash.teachers.translation import Translator
from flash.trainer.interface import Trainer

Scorer = Callable[[list[Example], int], list[Record]]
"""Takes examples and the number of the first, which seeds them. Gives each one's `samples`."""


def make_scorer(job: Job, trial: Trial, backend: Any, chat: Chat, stack: ExitStack) -> Scorer:
    if trial.measure == "loss":
        return lambda examples, _: [_loss(backend, chat, example) for example in examples]
    pools = stack.enter_context(open_pools(job))
    if pools.rewards:
        pools.rewards.progress = trial.progress
    collector, rate = stack.enter_context(open_collector(job, backend, chat, pools)), _rewards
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
        rollouts = collector.roll(examples, trial.samples, seeded)
        if not all(math.isfinite(one.sampled_logprobs.sum()) for one in rollouts.flat):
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
    signals, _ = ask_teacher(teacher, translator, rollouts, 0)
    return [total / n if n else None for total, n in map(divergence, rollouts, signals)]


def _loss(backend: Trainer, chat: Chat, example: Example) -> Record:
    loss = backend.measure(sft_batch([example]))["loss"]
    if not math.isfinite(loss):
        raise RunError(f"The loss on {example.place} is not finite. Try an earlier checkpoint.")
    answer = "\n".join(chat.decode(example.tokens[start:end]) for start, end in example.trained)
    return {
        "row": example.place,
        "prompt": chat.decode(example.tokens[: example.trained[0][0]]),
        "samples": [{"value": loss, "completion": answer, "tokens": example.trained_tokens}],
    }

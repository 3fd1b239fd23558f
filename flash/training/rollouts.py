"""Samples completions for examples, and scores them."""

import time
from collections import defaultdict
from dataclasses import dataclass
from math import isnan, sqrt
from statistics import fmean, stdev

import numpy as np

from flash.data.chat import Chat
from flash.data.prompts import message_text
from flash.data.store import Example
from flash.environments.pool import RewardPool
from flash.environments.reward import Score
from flash.errors import RunError
from flash.runs.jsonl import Record
from flash.teachers.translation import Signal
from flash.training.backend import Generated, Sampler, Sampling, TrainSequence


@dataclass(frozen=True)
class Rollout:
    example: Example
    generated: Generated
    text: str
    truncated: bool
    score: Score

    def as_sequence(
        self, weight: float, advantage: float, teacher: Signal | None = None
    ) -> TrainSequence:
        prompt = self.example.tokens
        tokens = np.array(prompt + self.generated.tokens, np.int32)
        trained = np.arange(len(prompt), len(tokens), dtype=np.int32)
        logprobs = np.array(self.generated.logprobs, np.float32)
        return TrainSequence(tokens, trained, weight, advantage, logprobs, teacher)

    def as_json(self) -> Record:
        return {
            "row": self.example.place,
            "prompt": message_text(self.example.messages[-1]),
            "completion": self.text,
            "tokens": len(self.generated.tokens),
            "truncated": self.truncated,
            "reward": self.score.value,
            "parts": self.score.parts,
            "error": self.score.error,
        }


@dataclass(frozen=True)
class Rollouts:
    groups: list[list[Rollout]]
    is_scored: bool
    generate_seconds: float
    score_seconds: float

    @property
    def flat(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]

    @property
    def flat_groups(self) -> int:
        """Groups without two different rewards, which teach nothing."""
        return sum(len({r.score.value for r in group} - {None}) < 2 for group in self.groups)

    def metrics(self) -> Record:
        rollouts = self.flat
        return (self._reward_metrics() if self.is_scored else {}) | {
            "completions": len(rollouts),
            "tokens": sum(len(rollout.generated.tokens) for rollout in rollouts),
            "completion_tokens": fmean(len(rollout.generated.tokens) for rollout in rollouts),
            "truncated": fmean(rollout.truncated for rollout in rollouts),
            "generate_seconds": self.generate_seconds,
            "score_seconds": self.score_seconds,
        }

    def _reward_metrics(self) -> Record:
        rollouts = self.flat
        scores = [rollout.score for rollout in rollouts]
        rewards = [score.value for score in scores if score.value is not None]
        parts = defaultdict(list)
        for score in scores:
            for name, value in score.parts.items():
                parts[f"reward/{name}"].append(value)
        errors = sum(score.error is not None for score in scores)
        spread = stdev(rewards) if len(rewards) > 1 else None
        return {
            "reward": fmean(rewards) if rewards else None,
            **{name: fmean(values) for name, values in parts.items()},
            "reward_std": spread,
            "reward_stderr": None if spread is None else spread / sqrt(len(rewards)),
            "unscored": len(scores) - len(rewards) - errors,
            "reward_errors": errors,
        }


@dataclass(frozen=True)
class Roller:
    sampler: Sampler
    chat: Chat
    rewards: RewardPool | None

    def roll(self, examples: list[Example], group_size: int, sampling: Sampling) -> Rollouts:
        repeated = [example for example in examples for _ in range(group_size)]
        started = time.perf_counter()
        outputs = self.sampler.generate([example.tokens for example in repeated], sampling)
        generated_at = time.perf_counter()
        arrived = sum(bool(output.tokens) for output in outputs)
        if arrived != len(repeated):
            raise RunError(f"The engine gave {arrived} completions for {len(repeated)} requests.")
        if any(isnan(sum(output.logprobs)) for output in outputs):
            raise RunError("The model's probabilities are not finite. Lower train.learning_rate.")
        read = [self._read(output, sampling) for output in outputs]
        items = list(zip(repeated, [text for _, text, _ in read], strict=True))
        scores = self.rewards.score(items) if self.rewards else [Score()] * len(items)
        flat = [
            Rollout(example, *completion, score)
            for example, completion, score in zip(repeated, read, scores, strict=True)
        ]
        groups = [flat[start : start + group_size] for start in range(0, len(flat), group_size)]
        seconds = (generated_at - started, time.perf_counter() - generated_at)
        return Rollouts(groups, self.rewards is not None, *seconds)

    def _read(self, output: Generated, sampling: Sampling) -> tuple[Generated, str, bool]:
        """The completion up to its end, its text, and whether the token limit cut it off."""
        has_ended = output.tokens[-1] in sampling.end_tokens
        body = output.tokens[:-1] if has_ended else output.tokens
        length, text, has_stopped = self.chat.cut_at_stop(body, sampling.stop)
        if has_stopped:
            output = Generated(output.tokens[:length], output.logprobs[:length])
        return output, text, not (has_ended or has_stopped)

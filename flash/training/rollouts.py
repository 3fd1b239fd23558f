"""Samples completions for examples, and scores them."""

import inspect
import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean, stdev

import numpy as np

from flash.data.chat import Chat
from flash.data.prompts import message_text
from flash.data.store import Example
from flash.environments.pool import RewardPool
from flash.environments.reward import Completion, Score
from flash.errors import InputError, RunError
from flash.runs.jsonl import Record
from flash.runs.pulse import Pulse
from flash.teachers.translation import Signal
from flash.training.backend import Generated, Sampler, Sampling, TrainSequence
from flash.training.ledger import Account, Ledger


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
        return TrainSequence(
            tokens, trained, weight, advantage, logprobs, teacher, self.example.images
        )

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
            **({"notes": self.score.notes} if self.score.notes else {}),
            **({"images": len(self.example.images)} if self.example.images else {}),
        }


@dataclass(frozen=True)
class Rollouts:
    groups: list[list[Rollout]]
    """One for each example. A completion that never came is absent from its group."""
    is_scored: bool
    generate_seconds: float
    score_seconds: float
    """The wait for rewards after generation. Most are scored during it."""
    account: Account = field(default_factory=Account)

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
            **{f"rollouts_{name}": number for name, number in vars(self.account).items()},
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


class _Completion:
    """Goes to the reward as soon as it is made, and is decoded only when someone needs its text."""

    def __init__(
        self, roller: "Roller", example: Example, output: Generated, sampling: Sampling
    ) -> None:
        self._chat, self._example, self._sampling = roller.chat, example, sampling
        self._output = output
        self._reading: tuple[Generated, str, bool] | None = None
        self._score: Future[Score] | None = None
        if roller.rewards:
            self._score = roller.rewards.submit(example, self._for_reward)

    def rollout(self) -> Rollout:
        try:
            score = self._score.result() if self._score else Score()
        except InputError as error:
            raise RunError(str(error), "user_code") from None
        return Rollout(self._example, *self._read(), score)

    def _for_reward(self) -> Completion:
        output, text, _ = self._read()
        return Completion(text, token_ids=output.tokens)

    def _read(self) -> tuple[Generated, str, bool]:
        """The completion up to its end, its text, and whether the token limit cut it off."""
        if self._reading is None:
            output, sampling = self._output, self._sampling
            has_ended = output.tokens[-1] in sampling.end_tokens
            body = output.tokens[:-1] if has_ended else output.tokens
            length, text, has_stopped = self._chat.cut_at_stop(body, sampling.stop)
            if has_stopped:
                output = Generated(output.tokens[:length], output.logprobs[:length])
            self._reading = output, text, not (has_ended or has_stopped)
        return self._reading


@dataclass(frozen=True)
class Roller:
    sampler: Sampler
    chat: Chat
    rewards: RewardPool | None
    max_retries: int = 2
    pulse: Pulse | None = None

    def roll(self, examples: list[Example], group_size: int, sampling: Sampling) -> Rollouts:
        repeated = [example for example in examples for _ in range(group_size)]
        started = time.perf_counter()
        ledger = Ledger(
            len(repeated), lambda slot, output: _Completion(self, repeated[slot], output, sampling)
        )
        for retry in range(self.max_retries + 1):
            if slots := ledger.open_round():
                asked = [repeated[slot] for slot in slots]
                self._generate(asked, sampling.reseeded(retry) if retry else sampling, ledger)
        generated_at = time.perf_counter()
        groups: list[list[Rollout]] = [[] for _ in examples]
        for slot, completion in ledger.close():
            # A reward is held to its own time limit, however long that is.
            self._beat("scoring", self.rewards.timeout_seconds if self.rewards else 0)
            groups[slot // group_size].append(completion.rollout())
        seconds = (generated_at - started, time.perf_counter() - generated_at)
        return Rollouts(groups, self.rewards is not None, *seconds, ledger.account)

    def _generate(
        self, examples: list[Example], sampling: Sampling, ledger: Ledger[_Completion]
    ) -> None:
        def finished(index: int, output: Generated) -> None:
            self._beat("generating")
            ledger.announce(index, output)

        self._beat("generating")
        takes_callback = len(inspect.signature(self.sampler.generate).parameters) > 2
        prompts, images = [e.tokens for e in examples], [e.images for e in examples]
        if any(images):
            ledger.settle(self.sampler.generate(prompts, sampling, finished, images))
        elif takes_callback:
            ledger.settle(self.sampler.generate(prompts, sampling, finished))
        else:
            ledger.settle(self.sampler.generate(prompts, sampling))

    def _beat(self, activity: str, allowance: float = 0.0) -> None:
        if self.pulse:
            self.pulse.beat(activity, allowance)

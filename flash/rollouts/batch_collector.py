"""Samples completions for examples, and scores them."""

import time
from concurrent.futures import Future
from dataclasses import dataclass

from flash.data.chat import Chat
from flash.data.store import Example
from flash.engines.interface import Generated, Sampler, Sampling
from flash.environments.pool import RewardPool
from flash.environments.scores import Completion, Score
from flash.errors import InputError, RunError
from flash.rollouts.ledger import Ledger
from flash.rollouts.scored import Rollout, Rollouts
from flash.rollouts.turns import read_turn
from flash.runs.heartbeat import Heartbeat


class _Completion:
    """Goes to the reward as soon as it is made, and is decoded only when someone needs its text."""

    def __init__(
        self, collector: "BatchCollector", example: Example, output: Generated, sampling: Sampling
    ) -> None:
        self._chat, self._example, self._sampling = collector.chat, example, sampling
        self._output = output
        self._reading: tuple[Generated, str, bool] | None = None
        self._score: Future[Score] | None = None
        if collector.rewards and not collector.rewards.wants_groups:
            self._score = collector.rewards.submit(example, self.for_reward)

    def rollout(self, score: Score | None) -> Rollout:
        score = score or (self._score.result() if self._score else Score())
        return Rollout(self._example, *self._read(), score)

    def for_reward(self) -> Completion:
        output, text, _ = self._read()
        return Completion(text, token_ids=output.tokens)

    def _read(self) -> tuple[Generated, str, bool]:
        asked = self._example.tokens, self._example.tools
        self._reading = self._reading or read_turn(self._chat, self._output, self._sampling, *asked)
        return self._reading


@dataclass(frozen=True)
class BatchCollector:
    sampler: Sampler
    chat: Chat
    rewards: RewardPool | None
    max_retries: int = 2
    heartbeat: Heartbeat | None = None

    def roll(self, examples: list[Example], group_size: int, sampling: Sampling) -> Rollouts:
        try:
            return self._roll(examples, group_size, sampling)
        except InputError as error:  # The reward no longer loads.
            raise RunError(str(error), "user_code") from None

    def _roll(self, examples: list[Example], group_size: int, sampling: Sampling) -> Rollouts:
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
        completions: list[list[_Completion]] = [[] for _ in examples]
        for slot, completion in ledger.close():
            completions[slot // group_size].append(completion)
        pending = list(map(self._submit_group, examples, completions))
        groups = list(map(self._scored, completions, pending))
        seconds = (generated_at - started, time.perf_counter() - generated_at)
        return Rollouts(groups, self.rewards is not None, *seconds, ledger.account)

    def _submit_group(
        self, example: Example, group: list[_Completion]
    ) -> Future[list[Score]] | None:
        if self.rewards and self.rewards.wants_groups:
            return self.rewards.submit_group(example, [each.for_reward() for each in group])
        return None

    def _scored(
        self, group: list[_Completion], scores: Future[list[Score]] | None
    ) -> list[Rollout]:
        # A reward is held to its own time limit, however long that is.
        limit = self.rewards.timeout_seconds if self.rewards else 0
        rollouts = []
        for index, completion in enumerate(group):
            self._beat("scoring", limit * len(group) if scores else limit)
            rollouts.append(completion.rollout(scores.result()[index] if scores else None))
        return rollouts

    def _generate(
        self, examples: list[Example], sampling: Sampling, ledger: Ledger[_Completion]
    ) -> None:
        def finished(index: int, output: Generated) -> None:
            self._beat("generating")
            ledger.announce(index, output)

        self._beat("generating")
        prompts, images = [e.tokens for e in examples], [e.images for e in examples]
        shown = images if any(images) else None
        ledger.settle(self.sampler.generate(prompts, sampling, finished, shown))

    def _beat(self, activity: str, allowance: float = 0.0) -> None:
        if self.heartbeat:
            self.heartbeat.beat(activity, allowance)

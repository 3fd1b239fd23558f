"""An on-policy distillation step: the student samples, the teacher scores, the student follows."""

import time
from collections.abc import Callable
from functools import partial

from flash.algorithms.advantages import group_advantages
from flash.algorithms.teaching import ask_teacher, divergence
from flash.errors import RunError, count
from flash.rollouts.batch_collector import Rollouts
from flash.rollouts.feed import RolloutFeed
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.teachers.scoring import Teacher
from flash.teachers.translation import Signal, Translator
from flash.trainer.interface import Trainer


class Opd:
    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        feed: RolloutFeed,
        teacher: Teacher,
        translator: Translator,
    ) -> None:
        self._config = job.config.opd
        self._trainer, self._feed = trainer, feed
        self._teacher, self._translator = teacher, translator
        self._heartbeat = Heartbeat(job.run)

    def step(self, step: int, learning_rate: float) -> Record:
        top_k = self._config.teacher_top_k
        rollouts, signals, metrics = self._taught(partial(self._feed.for_step, step), top_k)
        self._heartbeat.beat("updating")
        started, weight = time.perf_counter(), 1 / metrics["tokens"]
        rewards = [[rollout.score.value for rollout in group] for group in rollouts.groups]
        advantages = [value for group in group_advantages(rewards, "group") for value in group]
        batch = [
            rollout.as_sequence(weight, self._config.reward_weight * advantage, signal)
            for rollout, advantage, signal in zip(rollouts.flat, advantages, signals, strict=True)
            if rollout.generated.tokens
        ]
        learnt = self._trainer.update([batch], learning_rate)
        learnt["teacher_kl"] /= learnt["teacher_coverage"]
        return learnt | metrics | {"update_seconds": time.perf_counter() - started}

    def evaluate(self, step: int) -> Record:
        rollouts, signals, metrics = self._taught(partial(self._feed.held_out, step), 0)
        sums, lengths = zip(*map(divergence, rollouts.flat, signals), strict=True)
        total, scored = sum(sums), sum(lengths)
        return {
            "teacher_kl": total / scored,
            "teacher_coverage": scored / metrics["tokens"],
        } | metrics

    def _taught(
        self, roll: Callable[[int], Rollouts], top_k: int
    ) -> tuple[Rollouts, list[Signal], Record]:
        for attempt in range(1, self._config.max_attempts + 1):
            rollouts, started = roll(attempt), time.perf_counter()
            self._heartbeat.beat("asking the teacher")
            signals, asked = ask_teacher(self._teacher, self._translator, rollouts.flat, top_k)
            missed = sum(not len(signal.span_logprobs) for signal in signals)
            if missed < len(signals):
                measured = {
                    "teacher_missed": missed,
                    "teacher_attempts": attempt,
                    "teacher_seconds": time.perf_counter() - started,
                }
                return rollouts, signals, rollouts.metrics() | measured
        reason = getattr(self._teacher, "last_failure", None) if asked else None
        raise RunError(
            f"The teacher gave no signal in {count(self._config.max_attempts, 'attempt')}: "
            + (
                reason
                or "no completion could be put to it. They may be too long for its context, or "
                "hold no text that its tokenizer keeps."
            ),
            "infrastructure" if reason else "bad_config",
        )

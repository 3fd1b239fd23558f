"""A GRPO step: sample groups, compare within each, and update."""

import time

from flash.algorithms.advantages import group_advantages, token_weights
from flash.config.schema import GrpoConfig
from flash.rollouts.batch_collector import Rollout
from flash.rollouts.feed import RolloutFeed
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.trainer.interface import Trainer, TrainSequence


class Grpo:
    def __init__(self, job: Job, trainer: Trainer, feed: RolloutFeed) -> None:
        self._config, self._trainer, self._feed = job.config, trainer, feed
        self._heartbeat = Heartbeat(job.run)

    def step(self, step: int, learning_rate: float) -> Record:
        rollouts = self._feed.for_step(step)
        self._heartbeat.beat("updating")
        started, max_length = time.perf_counter(), self._config.rollout.max_completion_tokens
        batches = update_batches(rollouts.groups, self._config.grpo, max_length)
        return {
            **self._trainer.update(batches, learning_rate),
            **rollouts.metrics(),
            "flat_groups": rollouts.flat_groups / len(rollouts.groups),
            **(
                {"replaced_groups": len(rollouts.replaced)}
                if self._config.grpo.replace_flat
                else {}
            ),
            "update_seconds": time.perf_counter() - started,
        }

    def evaluate(self, step: int) -> Record:
        return self._feed.held_out(step).metrics()


def update_batches(
    groups: list[list[Rollout]], config: GrpoConfig, max_length: int
) -> list[list[TrainSequence]]:
    assert config.advantage_scale and config.aggregation
    rewards = [[rollout.score.value for rollout in group] for group in groups]
    rated = list(zip(groups, group_advantages(rewards, config.advantage_scale), strict=True))
    batches = []
    for first in range(config.updates_per_step):
        counted = [
            (rollout, advantage)
            for group, advantages in rated[first :: config.updates_per_step]
            for rollout, advantage in zip(group, advantages, strict=True)
            if rollout.score.value is not None and not (config.mask_truncated and rollout.truncated)
        ]
        lengths = [len(rollout.sampled) for rollout, _ in counted]
        weights = token_weights(lengths, config.aggregation, max_length)
        # Without a KL or entropy term, zero advantage is zero gradient: such a sequence counts
        # in the weights above, but needs no pass.
        batches.append(
            [
                rollout.as_sequence(weight, advantage)
                for (rollout, advantage), weight in zip(counted, weights, strict=True)
                if advantage or config.kl_coef or config.entropy_coef
            ]
        )
    return batches

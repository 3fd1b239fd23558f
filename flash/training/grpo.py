"""A GRPO step: sample groups, compare within each, and update."""

import time
from dataclasses import replace

import numpy as np

from flash.config.schema import GrpoConfig
from flash.data.order import rows_for_step
from flash.data.store import Example
from flash.runs import jsonl
from flash.runs.guards import Guards
from flash.runs.jsonl import Record
from flash.training.advantages import group_advantages, token_weights
from flash.training.backend import Backend, Sampling, TrainSequence
from flash.training.job import Job
from flash.training.rollouts import Roller, Rollout, Rollouts


class Grpo:
    def __init__(self, job: Job, backend: Backend, roller: Roller, guards: Guards) -> None:
        self._job, self._backend, self._roller, self._guards = job, backend, roller, guards
        self._sampling = Sampling.of(job.config.rollout, job.end_tokens)

    def step(self, step: int, learning_rate: float) -> Record:
        config, store = self._job.config, self._job.data.train.examples
        rollout = config.rollout
        rows = rows_for_step(step, len(store), rollout.prompts_per_step, config.train.seed)
        rollouts = self._roll(store.take(rows), rollout.group_size, self._sampling, step, "train")
        started = time.perf_counter()
        batches = update_batches(rollouts.groups, config.grpo, rollout.max_completion_tokens)
        learnt = self._backend.update(batches, learning_rate)
        return {
            **learnt,
            **rollouts.metrics(),
            "flat_groups": rollouts.flat_groups / len(rollouts.groups),
            "tokens": sum(len(rollout.generated.tokens) for rollout in rollouts.flat),
            "update_seconds": time.perf_counter() - started,
        }

    def evaluate(self, examples: list[Example], step: int) -> Record:
        sampling = replace(self._sampling, temperature=self._job.config.eval.temperature)
        return self._roll(examples, 1, sampling, step, "eval").metrics()

    def _roll(
        self, examples: list[Example], group_size: int, sampling: Sampling, step: int, split: str
    ) -> Rollouts:
        rollouts = self._roller.roll(examples, group_size, sampling)
        jsonl.append(
            self._job.run.samples_file,
            (
                {"step": step, "split": split, "group": index, **rollout.as_json()}
                for index, group in enumerate(rollouts.groups)
                for rollout in group
            ),
        )
        flat = rollouts.flat
        self._guards.check_scores([r.score for r in flat], [r.example.place for r in flat])
        return rollouts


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
        lengths = [len(rollout.generated.tokens) for rollout, _ in counted]
        weights = token_weights(lengths, config.aggregation, max_length)
        # Without a KL or entropy term, zero advantage is zero gradient: such a sequence counts
        # in the weights above, but needs no pass.
        batches.append(
            [
                _sequence(rollout, weight, advantage)
                for (rollout, advantage), weight in zip(counted, weights, strict=True)
                if advantage or config.kl_coef or config.entropy_coef
            ]
        )
    return batches


def _sequence(rollout: Rollout, weight: float, advantage: float) -> TrainSequence:
    prompt, generated = rollout.example.tokens, rollout.generated
    tokens = np.array(prompt + generated.tokens, np.int32)
    trained = np.arange(len(prompt), len(tokens), dtype=np.int32)
    logprobs = np.array(generated.logprobs, np.float32)
    return TrainSequence(tokens, trained, weight, advantage, logprobs)

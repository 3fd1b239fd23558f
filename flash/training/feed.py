"""The rollouts that a step or an evaluation works on, recorded and checked."""

from dataclasses import replace

from flash.data.order import rows_for_step
from flash.data.store import Example
from flash.environments.reward import Progress
from flash.runs import jsonl
from flash.runs.guards import Guards
from flash.runs.jsonl import Record
from flash.training.backend import Sampling
from flash.training.job import Job
from flash.training.rollouts import Roller, Rollouts


class RolloutFeed:
    def __init__(self, job: Job, roller: Roller, guards: Guards) -> None:
        self._job, self._roller, self._guards = job, roller, guards
        self._sampling = Sampling.of(job.config.rollout, job.end_tokens)

    def for_step(self, step: int, attempt: int = 1) -> Rollouts:
        rollout, store = self._job.config.rollout, self._job.data.train.examples
        rows = rows_for_step(
            step, len(store), rollout.prompts_per_step, self._job.config.train.seed
        )
        occasion = {"step": step, "split": "train", "attempt": attempt}
        return self._roll(store.take(rows), rollout.group_size, self._sampling, occasion)

    def held_out(self, step: int, attempt: int = 1) -> Rollouts:
        assert self._job.data.eval
        store = self._job.data.eval.examples
        sampling = replace(self._sampling, temperature=self._job.config.eval.temperature)
        occasion = {"step": step, "split": "eval", "attempt": attempt}
        return self._roll(list(store), 1, sampling, occasion)

    def _roll(
        self, examples: list[Example], group_size: int, sampling: Sampling, occasion: Record
    ) -> Rollouts:
        sampling = sampling.reseeded(self._job.config.train.seed, *occasion.values())
        if rewards := self._roller.rewards:
            finished = occasion["step"] - (occasion["split"] == "train")
            rewards.progress = Progress(finished, self._job.steps)
        rollouts = self._roller.roll(examples, group_size, sampling)
        jsonl.append(
            self._job.run.samples_file,
            (
                {**occasion, "group": index, **rollout.as_json()}
                for index, group in enumerate(rollouts.groups)
                for rollout in group
            ),
        )
        flat = rollouts.flat
        self._guards.check_rollouts(rollouts.account.missing, rollouts.account.requested)
        self._guards.check_scores([r.score for r in flat], [r.example.place for r in flat])
        return rollouts

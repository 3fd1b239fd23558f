"""A whole algorithm in one file: train on the best completion of each group."""

from flash.algorithms.interface import Algorithm
from flash.config.algorithms import Metric
from flash.trainer.loss import Loss


class BestOfN:
    def __init__(self, parts):
        self._trainer, self._feed = parts.trainer, parts.open_feed()

    def step(self, step, learning_rate):
        rollouts = self._feed.for_step(step)
        best = [max(group, key=lambda rollout: rollout.score.value) for group in rollouts.groups]
        weight = 1 / sum(len(rollout.sampled) for rollout in best)
        batch = [rollout.as_sequence(weight, 0.0) for rollout in best]
        return self._trainer.update([batch], learning_rate) | rollouts.metrics()

    def evaluate(self, step):
        return self._feed.held_out(step).metrics()


def cross_entropy(scores, batch):
    return -scores.logprobs_T, {"surprise": -scores.logprobs_T}


ALGORITHM = Algorithm(
    name="best",
    title="rejection sampling",
    data="prompts",
    metric=Metric("reward", "best-of-n reward", higher_is_better=True),
    needs_reward=True,
    defaults={"train": {"schedule": "linear"}},
    rules=lambda config: [(config.rollout.group_size < 3, "rollout.group_size", "too few to rank")],
    loss=lambda config: Loss(cross_entropy),
    steps=BestOfN,
)

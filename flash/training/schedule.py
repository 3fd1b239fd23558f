"""The learning rate, as a function of the step."""

import math

from flash.config.schema import TrainConfig


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """Steps count from 1. No step gets a rate of zero, which would waste its samples."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * factors[config.schedule]


def is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)

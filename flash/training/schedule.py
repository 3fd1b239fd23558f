"""The learning rate, as a function of the step."""

import math

from flash.config.schema import TrainConfig


def warmup_steps(config: TrainConfig, steps: int) -> int:
    # In floating point, 0.07 of 100 is a little over 7.
    return config.warmup_steps or math.ceil(round((config.warmup_ratio or 0) * steps, 9))


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    """Steps count from 1. No step gets a rate of zero, which would waste its samples."""
    warmup = warmup_steps(config, steps)
    if step <= warmup:
        return config.learning_rate * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.learning_rate * factors[config.schedule]


def is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)

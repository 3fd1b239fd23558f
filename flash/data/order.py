"""Which rows a step gets: a function of the seed and the step alone, so it needs no state."""

from functools import lru_cache

import numpy as np


def steps_per_epoch(rows: int, per_step: int, *, keep_partial: bool) -> int:
    """Rows that do not fill a step are skipped, or with `keep_partial` make a short last one."""
    return -(-rows // per_step) if keep_partial else rows // per_step


def rows_for_step(
    step: int, rows: int, per_step: int, seed: int, *, keep_partial: bool = False
) -> list[int]:
    """Steps count from 1. Each epoch is shuffled anew."""
    epoch, position = divmod(step - 1, steps_per_epoch(rows, per_step, keep_partial=keep_partial))
    return list(_shuffled(rows, seed, epoch)[position * per_step : (position + 1) * per_step])


def spare_rows(step: int, rows: int, taken: list[int], wanted: int, seed: int) -> list[int]:
    """Further rows for a step, all different from those that it has taken."""
    chance = np.random.RandomState([seed, step, 1])
    found = dict.fromkeys(taken)
    while len(found) < min(rows, len(taken) + wanted):
        found[chance.randint(rows)] = None
    return list(found)[len(taken) :]


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across numpy releases; Generator's is not.
    return np.random.RandomState([seed, epoch]).permutation(rows)

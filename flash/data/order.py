"""Which rows a step gets: a function of the seed and the step alone, so it needs no state."""

from functools import lru_cache

import numpy as np


def rows_for_step(
    step: int, rows: int, per_step: int, seed: int, *, keep_partial: bool = False
) -> list[int]:
    """Steps count from 1. Each epoch is shuffled anew.

    Rows that do not fill a step are skipped, or with `keep_partial` make a short last one.
    """
    steps_per_epoch = -(-rows // per_step) if keep_partial else rows // per_step
    epoch, position = divmod(step - 1, steps_per_epoch)
    return list(_shuffled(rows, seed, epoch)[position * per_step : (position + 1) * per_step])


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across numpy releases; Generator's is not.
    return np.random.RandomState([seed, epoch]).permutation(rows)

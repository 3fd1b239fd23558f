"""pass@k, and how sure a paired difference is."""

from collections.abc import Iterator, Sequence
from math import comb, floor

import numpy as np

CONFIDENCE = 0.95
SUBSETS = 8191
_DRAWS_AT_ONCE = 1 << 22


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def paired_interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """The mean's confidence interval, or None if there are too few pairs for one.

    It holds every shift that a sign-flip test would not reject, and those are bounded by the means
    of random subsets of the pairs. Unlike a t or bootstrap interval, it does not turn a few wins
    among many ties into a finding.
    """
    values = np.sort(np.asarray(differences, float))
    subsets = _subsets(len(values))
    means = np.concatenate([(part @ values) / part.sum(1) for part in subsets])
    outside = floor((len(means) + 1) * (1 - CONFIDENCE) / 2)
    if not outside:
        return None
    # Rounded, so that gains and losses that cancel give exactly 0.
    means = np.sort(means).round(12) + 0.0
    return float(means[outside - 1]), float(means[-outside])


def _subsets(size: int) -> Iterator[np.ndarray]:
    """Rows of 0s and 1s: every subset that is not empty, or a seeded sample of them."""
    if size <= SUBSETS.bit_length():
        yield (np.arange(1, 1 << size)[:, None] >> np.arange(size)) & 1
        return
    chance, rows = np.random.default_rng(0), max(1, _DRAWS_AT_ONCE // size)
    for start in range(0, SUBSETS, rows):
        drawn = chance.integers(0, 2, (min(rows, SUBSETS - start), size), np.int8)
        yield drawn[drawn.any(1)]

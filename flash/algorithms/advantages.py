"""From rewards to advantages, and from a way of averaging to each sequence's weight."""

from collections.abc import Sequence
from statistics import fmean, stdev

EPSILON = 1e-6


def group_advantages(groups: Sequence[Sequence[float | None]], scale: str) -> list[list[float]]:
    """A reward of None stays out of its group's baseline, and gets no advantage."""
    everything = [reward for group in groups for reward in group if reward is not None]
    batch_spread = stdev(everything) if len(everything) > 1 else 0.0
    advantages = []
    for group in groups:
        scored = [reward for reward in group if reward is not None]
        # Exactly zero, rather than the rounding error of a mean, blown up by a tiny spread.
        if len(set(scored)) < 2:
            advantages.append([0.0] * len(group))
            continue
        spread = stdev(scored) if scale == "group" else batch_spread
        mean, divisor = fmean(scored), 1.0 if scale == "none" else spread + EPSILON
        advantages.append([0.0 if r is None else (r - mean) / divisor for r in group])
    return advantages


def token_weights(lengths: Sequence[int], aggregation: str, max_length: int) -> list[float]:
    """For each sequence, the weight of one of its tokens in the batch's loss."""
    if aggregation == "sequence":
        return [1 / (len(lengths) * length) for length in lengths]
    total = sum(lengths) if aggregation == "token" else len(lengths) * max_length
    return [1 / total for _ in lengths]

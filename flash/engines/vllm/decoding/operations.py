"""Launches the decoding kernels. The tiles and depths were measured on an H100.

Names end in their shape: T tokens, I inputs, O outputs, and S splits of a product's sum.
"""

from dataclasses import dataclass
from math import ceil, e, log2
from typing import Any

import torch
from torch import Tensor

from flash.engines.vllm.decoding import kernels
from flash.models.fused.operations import next_power_of_2

PROCESSORS = 132
ROWS, COLUMNS, LEAST_TILE = 64, 128, 16
# Tiles on their way from memory, by the tile of tokens. At 128, more do not fit.
STAGES = {16: 6, 32: 6, 64: 5, 128: 4}
MOST_TOKENS, MOST_SPLITS, PREFETCHED = max(STAGES), 4, 2
# Cached tokens at a time and warps, by the head's size.
ATTENTION = {64: (32, 1), 128: (64, 4)}


@dataclass(frozen=True)
class Paged:
    """A layer's cache, as [pages, 2, tokens, heads, size], and the batch's places in it."""

    cache: Tensor
    slots_T: Tensor
    tables_TP: Tensor
    lengths_T: Tensor


def has_whole_tiles(weight_OI: Tensor) -> bool:
    return not (len(weight_OI) % ROWS or weight_OI.shape[1] % COLUMNS)


def product(inputs_TI: Tensor, weight_OI: Tensor, is_gated: bool = False) -> Tensor:
    """If gated, the weight holds the gates' rows and then the values'."""
    out_TO = inputs_TI.new_empty(len(inputs_TI), len(weight_OI) // (1 + is_gated))
    _multiply(inputs_TI, weight_OI, out_TO, 1, is_gated)
    return out_TO


def partial_products(inputs_TI: Tensor, weight_OI: Tensor) -> Tensor:
    """A weight with few rows would leave processors idle, so each takes a part of a sum."""
    tiles = len(weight_OI) // ROWS
    splits = min(range(1, MOST_SPLITS + 1), key=lambda n: ceil(tiles * n / PROCESSORS) / n)
    parts_STO = inputs_TI.new_empty(splits, len(inputs_TI), len(weight_OI), dtype=torch.float32)
    _multiply(inputs_TI, weight_OI, parts_STO, splits, False)
    return parts_STO


def _multiply(inputs_TI: Tensor, weight_OI: Tensor, out: Tensor, splits: int, gated: bool) -> None:
    tokens, width = inputs_TI.shape
    tile = max(LEAST_TILE, next_power_of_2(tokens))
    kernels.multiply[(len(weight_OI) // ROWS, splits)](
        *(inputs_TI.contiguous(), weight_OI, out, tokens, out.shape[-1], width),
        *(tile, ROWS, COLUMNS, splits, gated, PREFETCHED),
        num_stages=STAGES[tile],
        **_chained(out),
    )


def add_and_norm(parts_STO: Tensor, residual_TO: Tensor, gain_O: Tensor, epsilon: float) -> Tensor:
    """Adds the parts into the residual, and returns its RMS norm."""
    out_TO, (splits, tokens, width) = torch.empty_like(residual_TO), parts_STO.shape
    kernels.add_and_norm[(tokens,)](
        *(parts_STO, residual_TO, gain_O, out_TO, epsilon, width, next_power_of_2(width), splits),
        num_warps=8,
        **_chained(out_TO),
    )
    return out_TO


def attention(
    joined: Tensor,
    gains: tuple[Tensor, Tensor, float] | None,
    angles: Tensor,
    positions_T: Tensor,
    paged: Paged,
    scale: float,
) -> Tensor:
    """From each token's queries, keys and values to what it attends to. `gains` are those of the
    queries' and keys' norms, with their epsilon.

    The cache is written by a kernel of its own, as a sequence may read what another one writes.
    """
    *norms, epsilon = gains or (None, None, 0.0)
    (page, heads, size), tokens = paged.cache.shape[2:], len(joined)
    group = joined.shape[1] // (heads * size) - 2
    queries = joined.new_empty(tokens, group * heads * size)
    out, members = torch.empty_like(queries), next_power_of_2(group)
    kernels.rotate_and_cache[(heads, tokens)](
        *(joined.contiguous(), *norms, angles, positions_T, paged.slots_T, paged.cache, queries),
        *(epsilon, heads, group, members, size, page),
        num_warps=1,
        **_chained(out),
    )
    kernels.attend[(heads, tokens)](
        *(queries, paged.cache, paged.tables_TP, paged.lengths_T, out, paged.tables_TP.stride(0)),
        *(scale * log2(e), heads, group, max(LEAST_TILE, members), size, page),
        BLOCK=ATTENTION[size][0],
        num_warps=ATTENTION[size][1],
        num_stages=3,
        **_chained(out),
    )
    return out


def _chained(out: Tensor) -> dict[str, Any]:
    """Triton's interpreter cannot do this."""
    return {"CHAINED": out.is_cuda, "launch_pdl": out.is_cuda}

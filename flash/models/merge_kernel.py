"""Adds an adapter into a bfloat16 weight and rounds at random, in one pass over it."""

from math import ceil

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS, RANKS = 32, 128, 16


def merged(weight_OI: Tensor, up_OR: Tensor, down_RI: Tensor, scale: float, seed: int) -> Tensor:
    (outputs, width), out_OI = weight_OI.shape, weight_OI.new_empty(weight_OI.shape)
    tensors = (one.contiguous() for one in (weight_OI, up_OR, down_RI))
    _merge[(ceil(outputs / ROWS), ceil(width / COLUMNS))](
        *tensors, out_OI, outputs, width, len(down_RI), float(scale), seed, ROWS, COLUMNS, RANKS
    )
    return out_OI


@triton.jit(do_not_specialize=["seed"])
def _merge(
    weight: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    change = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rank, RANKS):
        inner = first + tl.arange(0, RANKS)
        ups = tl.load(
            up + row * rank + inner[None, :], (row < outputs) & (inner < rank)[None, :], 0
        )
        inside = (inner < rank)[:, None] & (column < width)
        downs = tl.load(down + inner[:, None] * width + column, inside, 0)
        change = tl.dot(ups, downs, change, input_precision="tf32x3")
    at, inside = row * width + column, (row < outputs) & (column < width)
    exact = tl.load(weight + at, inside).to(tl.float32) + scale * change
    # Philox passes the usual tests of randomness from 7 rounds on.
    noise = tl.randint(seed, at, n_rounds=7).to(tl.uint32, bitcast=True) >> 16
    bits = (exact.to(tl.uint32, bitcast=True) + noise) >> 16
    tl.store(out + at, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), inside)

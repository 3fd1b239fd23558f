"""Draws each row's token in one reading of its logits, with two random numbers.

vLLM copies the logits, draws a number for every one, and reads them again for the log-probability.
Here a block of the vocabulary is drawn by its share of the total, and then a token within it.
"""

from math import ceil

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash.models.fused.operations import next_power_of_2

BLOCK = 2048


def draw(
    logits_TV: Tensor, temperatures_T: Tensor, seeds_T: Tensor, positions_T: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens, and their log-probabilities at a temperature of 1. As in vLLM, the draw depends
    on a row's seed and position alone, and a temperature of 0 takes the likeliest token."""
    rows, size = logits_TV.shape
    blocks, logits = ceil(size / BLOCK), (logits_TV, logits_TV.stride(0), size)
    sums = logits_TV.new_empty(rows, blocks, 3, dtype=torch.float32)
    tokens_T, logprobs_T = seeds_T.new_empty(rows), sums.new_empty(rows)
    _sum_blocks[(blocks, rows)](*logits, temperatures_T, sums, BLOCK)
    _draw[(rows,)](
        *(*logits, temperatures_T, sums, seeds_T, positions_T, tokens_T, logprobs_T),
        *(blocks, next_power_of_2(blocks), BLOCK),
    )
    return tokens_T, logprobs_T


@triton.jit
def _block(logits: tl.tensor, size: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    column = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(logits + column, column < size, -float("inf")).to(tl.float32)


@triton.jit
def _shares(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    is_greedy = temperature == 0
    warm = tl.exp((values - peak) / tl.where(is_greedy, 1.0, temperature))
    return tl.where(is_greedy, (values == peak).to(tl.float32), warm)


@triton.jit
def _pick(shares: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Never a place with no share, however the running sums are rounded."""
    place, running = tl.arange(0, shares.shape[0]), tl.cumsum(shares)
    is_past = (running > uniform * tl.max(running)) & (shares > 0)
    return tl.min(tl.where(is_past, place, tl.max(tl.where(shares > 0, place, 0))))


@triton.jit
def _sum_blocks(
    logits: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A block's peak, and its totals under that peak, at the row's temperature and at 1."""
    block, row = tl.program_id(0), tl.program_id(1)
    values = _block(logits + row.to(tl.int64) * stride, size, block, BLOCK)
    peak = tl.maximum(tl.max(values), -1e30)
    sums += (row * tl.num_programs(0) + block) * 3
    tl.store(sums, peak)
    tl.store(sums + 1, tl.sum(_shares(values, peak, tl.load(temperatures + row))))
    tl.store(sums + 2, tl.sum(tl.exp(values - peak)))


@triton.jit
def _draw(
    logits: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, each = tl.program_id(0), tl.arange(0, BLOCKS)
    logits += row.to(tl.int64) * stride
    sums += (row * blocks + each) * 3
    temperature, inside = tl.load(temperatures + row), each < blocks
    peaks = tl.load(sums, inside, -float("inf"))
    peak, is_warm = tl.max(peaks), (temperature != 0).to(tl.float32)
    first, second, _, _ = tl.rand4x(tl.load(seeds + row), tl.load(positions + row).to(tl.int32))
    totals = _shares(peaks, peak, temperature) * tl.load(sums + 1, inside, 0.0)
    block = _pick(totals, first * is_warm)
    shares = _shares(_block(logits, size, block, BLOCK), peak, temperature)
    token = block * BLOCK + _pick(shares, second * is_warm)
    total = tl.sum(tl.exp(peaks - peak) * tl.load(sums + 2, inside, 0.0))
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) - peak - tl.log(total))

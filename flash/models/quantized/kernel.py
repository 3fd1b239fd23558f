"""Dequantises a weight in one trip through memory, from the stored layout or from Marlin's."""

from math import ceil
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 64


class Packed(NamedTuple):
    """A layer's values. The offsets say where its rows start in tensors that are Marlin's."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    words_offset: int | None
    scales_offset: int | None
    block_rows: int
    block_columns: int
    is_fp8: bool


def dequantize(packed: Packed, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    words, scales, zeros = packed[:3]
    words = words if packed.is_fp8 else words.view(torch.int32)
    out = torch.empty(rows, columns, dtype=dtype, device=words.device)
    # A program's columns lie within one block, and so have one scale for each row.
    width = 32 if packed.block_columns == 32 else 64
    _dequantize[(ceil(rows / ROWS), ceil(columns / width))](
        *(words, scales, scales if zeros is None else zeros, out, rows, columns),
        *(words.stride(0), scales.stride(0), 0 if zeros is None else zeros.stride(0)),
        *(packed.words_offset or 0, packed.scales_offset or 0),
        *(packed.block_rows, packed.block_columns, packed.is_fp8, zeros is not None),
        *(packed.words_offset is not None, packed.scales_offset is not None, ROWS, width),
    )
    return out


@triton.jit(do_not_specialize=["scales_stride", "zeros_stride", "block_columns"])
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    words_stride: tl.tensor,
    scales_stride: tl.tensor,
    zeros_stride: tl.tensor,
    words_offset: tl.tensor,
    scales_offset: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    block_columns: tl.tensor,
    IS_FP8: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    MARLIN_WORDS: tl.constexpr,
    MARLIN_SCALES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside, block = (row < rows) & (column < columns), tl.program_id(1) * WIDTH // block_columns
    if MARLIN_WORDS:
        # A tile of 64 rows by 16 columns is stored in the order in which a warp's 32 threads
        # hold it for the tensor cores.
        n, k = row + words_offset, column
        thread, quarter, half = n % 8 * 4 + k % 8 // 2, n % 64 // 16, n % 16 // 8
        if IS_FP8:
            at = n // 64 * 256 + thread * 8 + quarter * 2 + half
            shift = 8 * (k % 2 * 2 + k % 16 // 8)
        else:
            at = n // 64 * 128 + thread * 4 + quarter
            shift = 4 * (k % 2 * 4 + half * 2 + k % 16 // 8)
        bits = tl.load(words + k // 16 * words_stride + at, inside, 0) >> shift
    elif IS_FP8:
        bits = tl.load(words + row * words_stride + column, inside, 0).to(tl.int32)
    else:
        bits = tl.load(words + row * words_stride + column // 8, inside, 0) >> (column % 8 * 4)
    if IS_FP8:
        # By way of float16, since Triton has no FP8 on cards before compute capability 8.9.
        widened = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        codes = widened.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif HAS_ZEROS:
        zero = tl.load(zeros + row * zeros_stride + block, row < rows, 0)
        codes = ((bits & 15) - zero.to(tl.int32)).to(tl.float32)
    else:
        codes = ((bits & 15) - 8).to(tl.float32)
    if MARLIN_SCALES:
        # Each 64 rows are an 8 by 8 matrix, transposed.
        m = row + scales_offset
        place = block * scales_stride + m // 64 * 64 + m % 8 * 8 + m % 64 // 8
    else:
        place = row // BLOCK_ROWS * scales_stride + block
    exact = codes * tl.load(scales + place, row < rows, 0.0).to(tl.float32)
    # To the nearest bfloat16, whatever the output's format.
    word = exact.to(tl.int32, bitcast=True)
    rounded = ((word + 0x7FFF + ((word >> 16) & 1)) >> 16) << 16
    tl.store(
        out + row.to(tl.int64) * columns + column, rounded.to(tl.float32, bitcast=True), inside
    )

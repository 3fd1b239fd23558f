"""Packed attention that reads a shared prompt where it lies. FlashAttention needs a copy of it for
each sequence, and the copies' slopes then take as long to add up as attention's own."""

from functools import cache
from math import ceil, e, log2
from typing import Any

import torch
from torch import Tensor

from flash.models.fused import attention_kernels as kernels

# The tokens that a program takes, and those that it meets at a time. Measured on an H100.
ROWS, STEP = 64, 32
HEAD_SIZES = (64, 128)


def can_attend(query: Tensor) -> bool:
    """On a CPU, this is Triton's interpreter."""
    suits = not query.is_cuda or (query.dtype == torch.bfloat16 and _is_hopper(query.device))
    return suits and query.shape[-1] in HEAD_SIZES


@cache
def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


class Attention(torch.autograd.Function):
    """Takes and gives [tokens, heads, size]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float
    ) -> Tensor:
        inputs = query.contiguous(), key.contiguous(), value.contiguous(), spans
        out, ctx.scale = torch.empty_like(inputs[0]), scale
        log_totals = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        _launch(kernels.attend, scale, *inputs, out, log_totals)
        ctx.save_for_backward(*inputs, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, log_totals = ctx.saved_tensors
        of_queries, both = torch.empty_like(out), out.new_empty(2, *out.shape)
        shared = log_totals, slope.contiguous(), torch.empty_like(log_totals)
        _launch(kernels.attend_query_slope, ctx.scale, *inputs, out, *shared, of_queries)
        _launch(kernels.attend_key_slopes, ctx.scale, *inputs, *shared, *both)
        if (heads := inputs[1].shape[1]) < out.shape[1]:
            both = both.unflatten(2, (heads, -1)).sum(3)
        return of_queries, *both, None, None


def _launch(kernel: Any, scale: float, query: Tensor, key: Tensor, *rest: Tensor) -> None:
    tokens, heads, size = query.shape
    sizes = heads, heads // key.shape[1], size, ROWS, STEP
    kernel[(heads, ceil(tokens / ROWS))](query, key, *rest, tokens, scale * log2(e), *sizes)

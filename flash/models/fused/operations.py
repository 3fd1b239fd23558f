"""The Triton kernels as differentiable functions."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor

from flash.models.fused import kernels
from flash.models.fused.lora import fp32_product

BLOCK = 4096


def next_power_of_2(size: int) -> int:
    """Triton's own, and its cdiv, take the CPU nearly as long as a launch."""
    return 1 << (size - 1).bit_length()


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, epsilon: float, offset: int = 0
    ) -> Tensor:
        values, ctx.epsilon, ctx.offset = values.contiguous(), epsilon, offset
        ctx.save_for_backward(values, weight)
        return rms_norm(values, weight, epsilon, offset=offset)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        slope = rms_norm(values, weight, ctx.epsilon, slope.contiguous(), ctx.offset)
        return slope, None, None, None


def rms_norm(
    values: Tensor, weight: Tensor, epsilon: float, slope: Tensor | None = None, offset: int = 0
) -> Tensor:
    """The gain is `offset` plus the weight. Given the result's `slope`, it returns the values'."""
    out, width = torch.empty_like(values), values.shape[-1]
    rows, columns = values.numel() // width, next_power_of_2(width)
    at_once, is_backward = max(1, BLOCK // columns), slope is not None
    tensors = (values, weight, slope if is_backward else values, out)
    kernels.rms_norm[(ceil(rows / at_once),)](
        *tensors, rows, epsilon, width, columns, at_once, is_backward, offset, num_warps=8
    )
    return out


class Rotate(torch.autograd.Function):
    """Rotary positions, for [rows, tokens, heads, dim] and angles of [rows or 1, tokens, dim]."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = (cos.contiguous(), sin.contiguous())
        return rotate(values, ctx.angles)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return rotate(slope, ctx.angles, is_backward=True), None, None


def rotate(values: Tensor, angles: Sequence[Tensor], is_backward: bool = False) -> Tensor:
    values = values.contiguous()
    out, (heads, width) = torch.empty_like(values), values.shape[-2:]
    rows, columns = values.numel() // width, next_power_of_2(width // 2)
    at_once = max(1, BLOCK // (4 * columns))
    sizes = (rows, angles[0].numel() // width, heads, width // 2, columns, at_once)
    kernels.rotate[(ceil(rows / at_once),)](values, *angles, out, *sizes, is_backward)
    return out


class Gate(torch.autograd.Function):
    """silu(gates) * values."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor) -> Tensor:
        gates, values = gates.contiguous(), values.contiguous()
        ctx.save_for_backward(gates, values)
        return gate(gates, values)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, Tensor]:
        gates, values = ctx.saved_tensors
        return gate_backward(gates, values, slope.contiguous(), torch.empty_like(gates))


def gate(gates: Tensor, values: Tensor) -> Tensor:
    out, size = torch.empty_like(gates), gates.numel()
    kernels.gate[(ceil(size / BLOCK),)](gates, values, out, size, BLOCK, num_warps=8)
    return out


def gate_backward(
    gates: Tensor, values: Tensor, slope: Tensor, into: Tensor
) -> tuple[Tensor, Tensor]:
    """The gates' slope goes `into` a tensor, which may be `slope` itself."""
    slopes, size = (into, torch.empty_like(values)), gates.numel()
    kernels.gate_backward[(ceil(size / BLOCK),)](
        gates, values, slope, *slopes, size, BLOCK, num_warps=8
    )
    return slopes


def choose_tokens(
    hidden_TH: Tensor, head_VH: Tensor, targets_T: Tensor, vocab_size: int, temperature: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The targets' log-probabilities at `temperature` and at 1, and the slope of the first in the
    hidden state, if that has a gradient. Logits stay in fp32: bfloat16 holds them only to 0.1."""
    logits_TV = fp32_product(hidden_TH.detach().to(head_VH.dtype), head_VH.T)
    slopes_TV = head_VH.new_empty(logits_TV.shape) if hidden_TH.requires_grad else None
    logprobs = target_logprobs(logits_TV, targets_T, vocab_size, temperature, slopes_TV)
    return *logprobs, None if slopes_TV is None else slopes_TV @ head_VH


def target_logprobs(
    logits_TV: Tensor,
    targets_T: Tensor,
    vocab_size: int,
    temperature: float = 1.0,
    slopes_TV: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """At `temperature` and at 1. Fills `slopes_TV` with the first one's slope in each logit."""
    (rows, width), wants_slopes = logits_TV.shape, slopes_TV is not None
    logprobs_T, raw_T = logits_TV.new_empty(rows), logits_TV.new_empty(rows)
    kernels.choose_token[(rows,)](
        *(logits_TV, targets_T, logprobs_T, raw_T, slopes_TV if wants_slopes else logits_TV),
        *(1 / temperature, width, vocab_size, 2 * BLOCK, temperature != 1, wants_slopes),
        num_warps=16,
    )
    return logprobs_T, raw_T

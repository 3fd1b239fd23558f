"""One layer's quantised values: rounded from its weight, or read from a published checkpoint."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch import Tensor

from flash.models.quantized.scheme import Scheme

FP8 = torch.float8_e4m3fn
# Where AWQ puts each of eight neighbouring outputs within a word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
Take = Callable[[str], Tensor]
"""Gives one of a layer's tensors, by the last part of its name."""


class Values(NamedTuple):
    """A weight is (code - zero) * scale."""

    codes_OI: Tensor
    """FP8, or int8 from -8 to 7."""
    scales: Tensor
    zeros: Tensor | None = None


def round_weight(weight_OI: Tensor, scheme: Scheme) -> Values:
    """To the nearest. No sum is taken, so that every machine gets the same bits."""
    parts = weight_OI.float().unflatten(1, (-1, scheme.columns or weight_OI.shape[1]))
    low, high = parts.aminmax(dim=-1, keepdim=True)
    if scheme.name == "fp8":
        # A power of two costs a floating-point format nothing, and bfloat16 holds each product.
        exponents = (torch.maximum(-low, high) / torch.finfo(FP8).max).frexp().exponent
        scales = torch.ldexp(torch.ones_like(high), exponents)
        return Values((parts / scales).to(FP8).flatten(1), scales.squeeze(-1))
    # The scale's sign gives the largest weight the code -8, so that all sixteen codes are used.
    scales = (torch.where(high > -low, high, low) / -8).bfloat16().float()
    scales = scales.masked_fill(scales == 0, 1)
    codes = (parts / scales).round_().clamp_(-8, 7)
    return Values(codes.to(torch.int8).flatten(1), scales.squeeze(-1))


def read_values(take: Take, scheme: Scheme, size: torch.Size) -> Values:
    """Raises ValueError, with the cause, for values that are not what the config said."""
    if scheme.method is None:
        if not (weight := take("weight")).is_floating_point() or weight.element_size() < 2:
            raise ValueError(f"is stored as {weight.dtype}, with no quantization_config")
        return round_weight(weight, scheme)
    if scheme.name == "fp8":
        return _fp8(take, scheme, size)
    if scheme.method == "compressed-tensors":
        codes, scales = unpack_from_int32(take("weight_packed"), 4, size), take("weight_scale")
        if scheme.symmetric:
            return Values(codes, scales)
        return Values(codes, scales, _unpack(take("weight_zero_point").T).T)
    scales, zeros = take("scales").T, _unpack(take("qzeros"))
    if scheme.method == "awq":
        return Values(_in_awq_order(_unpack(take("qweight"))).T, scales, _in_awq_order(zeros).T)
    # GPTQ stores each zero point less one, in four bits.
    codes, zeros = _unpack(take("qweight").T), (zeros.T + 9) % 16 - 8
    if scheme.symmetric and zeros.any():
        raise ValueError("has zero points, although its config says that it is symmetric")
    return Values(codes, scales, None if scheme.symmetric else zeros)


def _fp8(take: Take, scheme: Scheme, size: torch.Size) -> Values:
    if (codes := take("weight")).dtype != FP8:
        raise ValueError(f"is stored as {codes.dtype}, and Flash needs every linear layer in FP8")
    if scheme.columns:
        return Values(codes, take("weight_scale_inv" if scheme.method == "fp8" else "weight_scale"))
    return Values(codes, take("weight_scale").reshape(-1, 1).expand(size[0], 1))


def _unpack(words: Tensor) -> Tensor:
    return unpack_from_int32(words, 4, torch.Size([len(words), 8 * words.shape[1]]))


def _in_awq_order(codes: Tensor) -> Tensor:
    return codes.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)

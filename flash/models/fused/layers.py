"""Gives a model's modules their fused forms."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from flash.models.fused.lora import lora_forward
from flash.models.fused.matching import (
    ROTARY,
    calls_rotary,
    is_attention,
    is_gated_mlp,
    is_gated_norm,
    is_offset_norm,
    is_rms_norm,
    sliding_window,
)
from flash.models.quantized.linear import QuantizedLinear

Forward = Callable[..., Any]


def fuse(model: nn.Module, with_kernels: bool, rounds_first: bool = False) -> list[nn.Module]:
    """Returns the modules that it changed. Without Triton's kernels, those are the adapter's."""
    changed = []
    adapted: Forward = partial(lora_forward, rounds_first=rounds_first)
    for module in model.modules():
        forward = adapted if _is_plain_lora(module) else None
        if with_kernels:
            forward = forward or _kernel_forward(module, rounds_first)
        if forward and "forward" not in vars(module):
            module.forward = MethodType(forward, module)
            changed.append(module)
    return changed


def unfuse(modules: list[nn.Module]) -> None:
    for module in modules:
        del module.forward


def _is_plain_lora(module: Any) -> bool:
    return type(module) is LoraLinear and type(module.base_layer) in (nn.Linear, QuantizedLinear)


def _are_plain(*layers: Any) -> bool:
    return all(_is_plain_lora(one) or type(one) in (nn.Linear, QuantizedLinear) for one in layers)


def _kernel_forward(module: Any, rounds_first: bool) -> Forward | None:
    from flash.models.fused.blocks import FusedAttention, FusedMlp

    if is_rms_norm(module):
        return _norm_forward
    if is_offset_norm(module):
        return _offset_norm_forward
    if is_gated_norm(module):
        return _gated_norm_forward
    if is_gated_mlp(module) and _are_plain(module.gate_proj, module.up_proj, module.down_proj):
        return FusedMlp(module, rounds_first)
    if not calls_rotary(module):
        return None
    plain = _with_fused_rotary(type(module).forward)
    if is_attention(module) and _are_plain(*(getattr(module, f"{x}_proj") for x in "qkvo")):
        return FusedAttention(module, sliding_window(module), plain, rounds_first)
    return plain


@cache
def _with_fused_rotary(forward: Any) -> Forward:
    """A copy of an attention layer's forward, in which one global name means another function."""
    names = forward.__globals__ | {ROTARY: _rotary}
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


@cache
def _operations() -> Any:
    # Triton is absent from machines that cannot run it.
    from flash.models.fused import operations

    return operations


def _norm_forward(norm: Any, hidden_states: Tensor) -> Any:
    return _operations().RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)


def _offset_norm_forward(norm: Any, x: Tensor) -> Any:
    return _operations().RmsNorm.apply(x, 1 + norm.weight.float(), norm.eps)


def _gated_norm_forward(norm: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    return _operations().Gate.apply(gate, _norm_forward(norm, hidden_states))


def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    if unsqueeze_dim != 1 or cos.shape[1:] != q.shape[2:] or cos.shape[1:] != k.shape[2:]:
        return llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)
    rotate = _operations().Rotate.apply
    return tuple(rotate(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))

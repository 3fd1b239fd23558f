"""The forwards that use Triton's kernels, and which module gets which."""

from functools import cache
from types import FunctionType
from typing import Any

from torch import Tensor
from transformers.models.llama import modeling_llama as llama

from flash.models.fused.blocks import FusedAttention, FusedMlp
from flash.models.fused.layers import Forward
from flash.models.fused.matching import (
    ROTARY,
    are_plain,
    calls_rotary,
    is_attention,
    is_gated_mlp,
    is_gated_norm,
    is_offset_norm,
    is_rms_norm,
    sliding_window,
)
from flash.models.fused.operations import Gate, RmsNorm, Rotate


def kernel_forward(module: Any, rounds_first: bool) -> Forward | None:
    if is_rms_norm(module):
        return _norm_forward
    if is_offset_norm(module):
        return _offset_norm_forward
    if is_gated_norm(module):
        return _gated_norm_forward
    if is_gated_mlp(module) and are_plain(module.gate_proj, module.up_proj, module.down_proj):
        return FusedMlp(module, rounds_first)
    if not calls_rotary(module):
        return None
    plain = _with_fused_rotary(type(module).forward)
    if is_attention(module) and are_plain(*(getattr(module, f"{x}_proj") for x in "qkvo")):
        return FusedAttention(module, sliding_window(module), plain, rounds_first)
    return plain


@cache
def _with_fused_rotary(forward: Any) -> Forward:
    """A copy of an attention layer's forward, in which one global name means another function."""
    names = forward.__globals__ | {ROTARY: _rotary}
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _norm_forward(norm: Any, hidden_states: Tensor) -> Any:
    return RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)


def _offset_norm_forward(norm: Any, x: Tensor) -> Any:
    return RmsNorm.apply(x, norm.weight, norm.eps, 1)


def _gated_norm_forward(norm: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    return Gate.apply(gate, _norm_forward(norm, hidden_states))


def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    if unsqueeze_dim != 1 or cos.shape[1:] != q.shape[2:] or cos.shape[1:] != k.shape[2:]:
        return llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)
    return tuple(Rotate.apply(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))

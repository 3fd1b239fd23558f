"""Which modules have a fused form.

transformers copies Llama's layers into most other families. A module counts only if its code is
still the same as Llama's, whatever its name. Qwen3.5 has a few layers of its own.
"""

from types import FunctionType
from typing import Any

from peft.tuners.lora import Linear as LoraLinear
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from flash.models.quantized.linear import QuantizedLinear

ROTARY = "apply_rotary_pos_emb"


def is_plain_lora(module: Any) -> bool:
    return type(module) is LoraLinear and type(module.base_layer) in (nn.Linear, QuantizedLinear)


def are_plain(*layers: Any) -> bool:
    return all(is_plain_lora(one) or type(one) in (nn.Linear, QuantizedLinear) for one in layers)


def is_rms_norm(module: Any) -> bool:
    return _is_like(module, llama.LlamaRMSNorm) and module.weight.dim() == 1


def is_gated_mlp(module: Any) -> bool:
    silus = (nn.SiLU, type(ACT2FN["silu"]))
    return _is_like(module, llama.LlamaMLP) and type(module.act_fn) in silus


def is_attention(module: Any) -> bool:
    """Llama's, or that with a sliding window, or that with Qwen3's norms of each head too."""
    if hasattr(module, "q_norm"):
        return _is_like(module, Qwen3Attention) and all(
            map(is_rms_norm, (module.q_norm, module.k_norm))
        )
    return _is_like(module, llama.LlamaAttention, MistralAttention, Qwen2Attention)


def sliding_window(attention: Any) -> int | None:
    """From where the layer's own code takes it."""
    if _is_like(attention, llama.LlamaAttention):
        return None
    source = attention.config if _is_like(attention, MistralAttention) else attention
    return getattr(source, "sliding_window", None)


def _is_like(module: Any, *classes: Any) -> bool:
    return any(_is_same(type(module).forward, one.forward) for one in classes)


def is_gated_delta(module: Any) -> bool:
    return _is_of_qwen3_5(module, "GatedDeltaNet")


def delta_inputs(layer: Any) -> list[Any]:
    """A gated-delta layer's linear layers that read its input."""
    return [layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b, layer.in_proj_z]


def is_offset_norm(module: Any) -> bool:
    """Its gain is one more than its weight."""
    return _is_of_qwen3_5(module, "RMSNorm")


def is_gated_norm(module: Any) -> bool:
    return _is_of_qwen3_5(module, "RMSNormGated")


def _is_of_qwen3_5(module: Any, kind: str) -> bool:
    """By name, which spares every other model the import of that family's code."""
    return type(module).__name__ in (f"Qwen3_5{kind}", f"Qwen3_5Moe{kind}")


def calls_rotary(module: Any) -> bool:
    forward = type(module).forward
    if not isinstance(forward, FunctionType) or ROTARY not in forward.__code__.co_names:
        return False
    helpers = (ROTARY, "rotate_half")
    return all(_is_same(forward.__globals__.get(name), getattr(llama, name)) for name in helpers)


def _is_same(function: Any, model: Any) -> bool:
    def code(one: FunctionType) -> tuple[Any, ...]:
        constants = [c for c in one.__code__.co_consts if c != one.__doc__ and c is not None]
        return one.__code__.co_code, one.__code__.co_names, constants

    are_functions = isinstance(function, FunctionType) and isinstance(model, FunctionType)
    # A decorator's wrapper is the same code around any function.
    return are_functions and not function.__closure__ and code(function) == code(model)

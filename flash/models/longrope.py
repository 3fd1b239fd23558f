"""LongRoPE, which has one set of rotary frequencies for short sequences and one for long ones.

transformers chooses by the longest sequence in each pass. vLLM chooses once, by the engine's
context length, since its cache must stay valid while a sequence grows.
"""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def short_context(config: Any) -> int | None:
    """The most tokens that the short frequencies serve. None without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def fix_frequencies(language: Any, context: int) -> None:
    """Chooses as vLLM does. Within a short context, transformers does so by itself."""
    config = language.config
    if context <= (short_context(config) or context):
        return
    rope = config.rope_parameters
    rope |= {name: rope[name.replace("short_", "long_")] for name in rope if "short_" in name}
    for module in language.modules():
        if hasattr(module, "original_inv_freq"):
            device = module.original_inv_freq.device
            module.original_inv_freq, _ = ROPE_INIT_FUNCTIONS["longrope"](config, device)

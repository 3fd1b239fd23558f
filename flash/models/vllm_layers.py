"""The layers whose adapter the pinned vLLM refuses, or loads and then applies wrongly."""

from typing import Any


def why_vllm_fails(skeleton: Any, name: str) -> str | None:
    """These are right once merged, since vLLM then loads them as it does the base's weights."""
    parent, _, layer = name.rpartition(".")
    family = skeleton.config.get_text_config().model_type
    if layer == "kv_b_proj":
        return "it decodes with a copy of the base's weights"
    if layer == "gate_up_proj" and family in ("glm", "glm4"):
        return "it takes an adapter only for each half"
    if layer in ("q_proj", "k_proj") and family == "llama4_text":
        return "it reorders the base's rows, but not the adapter's"
    if layer == "k_proj" and getattr(skeleton.get_submodule(parent), "v_proj", False) is None:
        return "this layer also makes the values, which vLLM leaves unadapted"
    return None

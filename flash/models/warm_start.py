"""Reads the adapter in lora.init_from, and refuses one that would not be carried over exactly."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from flash.errors import KeyRefused, first_line
from flash.models.adapter_spec import CONFIG_FILE, WEIGHTS_FILE

_PREFIX = "base_model.model."
# Any other key that is set may change the forward pass, a later peft's among them.
_HARMLESS = {
    *("r", "lora_alpha", "lora_dropout", "fan_in_fan_out", "inference_mode", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "runtime_config"),
    # The stored weights say which layers are adapted.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These act only with another key.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "eva_config", "loftq_config"),
}
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_STORED_BESIDE = {"modules_to_save", "trainable_token_indices"}
_FEATURES = {
    "init_lora_weights": "which alters the base",
    "use_dora": "DoRA",
    "use_rslora": "rsLoRA",
    "alora_invocation_tokens": "aLoRA",
    "modules_to_save": "fully trained layers",
    "trainable_token_indices": "trained tokens",
}


def read_earlier(folder: Path, layers: dict[str, tuple[int, int]]) -> tuple[set[str], int, int]:
    """Its layers, rank and alpha. `layers` are the model's, with their input and output sizes."""

    def refuse(problem: str) -> KeyRefused:
        return KeyRefused("lora.init_from", f"the adapter in {folder} {problem}")

    merge = (
        "Flash continues plain LoRA adapters only. Merge this one into its base with peft, and "
        "name the result as the model."
    )
    try:
        saved = json.loads((folder / CONFIG_FILE).read_bytes())
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        extra = sorted(k for k in shapes if not k.endswith((".lora_A.weight", ".lora_B.weight")))
        if features := _features(saved, has_extra_weights=bool(extra)):
            raise refuse(f"uses {' and '.join(features)}. {merge}")
        rank, alpha = int(saved["r"]), float(saved["lora_alpha"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise refuse(f"is not a readable LoRA adapter: {first_line(error)}") from None
    if not alpha.is_integer() or rank > 512:
        raise refuse(f"uses a fractional alpha or a rank over 512. {merge}")
    names = {key.removeprefix(_PREFIX).rsplit(".", 2)[0] for key in shapes}
    if extra or (heads := [name for name in names if name.endswith("lm_head")]):
        held = extra[0].removeprefix(_PREFIX) if extra else f"an adapter for {heads[0]}"
        raise refuse(f"also holds {held}, which Flash does not train. {merge}")
    expected = {}
    for name in names & layers.keys():
        inputs, outputs = layers[name]
        expected[f"{_PREFIX}{name}.lora_A.weight"] = (rank, inputs)
        expected[f"{_PREFIX}{name}.lora_B.weight"] = (outputs, rank)
    if not shapes or shapes != expected:
        odd = min(set(shapes.items()) ^ set(expected.items()), default=("any weight",))[0]
        raise refuse(f"does not fit this model, at {odd}. Use the model it was trained on.")
    return names, rank, int(alpha)


def _features(saved: dict[str, Any], has_extra_weights: bool) -> list[str]:
    """What it has beyond plain LoRA, by name."""
    ignored = _HARMLESS if has_extra_weights else _HARMLESS | _STORED_BESIDE
    found = []
    for key, value in saved.items():
        if value and key not in ignored and value not in _PLAIN_VALUES.get(key, ()):
            named = f"{key}={value}" if key in _PLAIN_VALUES else key
            found.append(f"{named} ({_FEATURES[key]})" if key in _FEATURES else named)
    return found

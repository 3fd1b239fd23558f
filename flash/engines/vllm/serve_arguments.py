"""The command line of vLLM's own server, for a base model and one adapter."""

import json
from pathlib import Path
from typing import Any

from flash.data.tokenizer_folder import lacks_processor
from flash.engines.vllm.model_arguments import LOAD_FORMAT, model_arguments
from flash.models.adapter_spec import AdapterSpec
from flash.models.facts import ModelShape

_SAME_NAME = (
    *("max_num_seqs", "max_model_len", "kv_cache_dtype", "kv_cache_memory_bytes"),
    *("gpu_memory_utilization", "tensor_parallel_size", "max_lora_rank", "enforce_eager"),
)


def engine_arguments(
    folder: Path,
    model: ModelShape,
    settings: dict[str, Any],
    has_flashinfer: bool = False,
    adapter: AdapterSpec | None = None,
) -> dict[str, Any]:
    """None of these depends on `has_flashinfer`, which callers may still pass."""
    slots = settings["max_num_seqs"]
    sizes = sorted({slots, *(1 << power for power in range(slots.bit_length()))})
    arguments = {name: settings[name] for name in _SAME_NAME} | {
        "model": str(folder),
        **model_arguments(folder, adapter),
        "load_format": LOAD_FORMAT,
        "dtype": "bfloat16",
        "enable_lora": True,
        "enable_prefix_caching": settings["prefix_caching"],
        # Not the sampling defaults in the model's own generation config.
        "generation_config": "vllm",
        "distributed_executor_backend": "uni" if settings["tensor_parallel_size"] == 1 else "mp",
        "worker_extension_cls": f"{__package__}.worker_extension.LoraLoader",
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": sizes,
        },
        "disable_uvicorn_access_log": True,
    }
    if settings["attention_backend"] != "auto":
        arguments["attention_backend"] = settings["attention_backend"]
    if model.has_vision and lacks_processor(folder):
        arguments["language_model_only"] = True
    elif model.has_vision:
        # Profiling would encode the largest images that the model takes, to size a pinned cache.
        arguments |= {"limit_mm_per_prompt": {"video": 0}, "skip_mm_profiling": True}
    if model.has_vision and settings["vision_attention_backend"] != "auto":
        arguments["mm_encoder_attn_backend"] = settings["vision_attention_backend"]
    return arguments


def as_words(arguments: dict[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *value]
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words

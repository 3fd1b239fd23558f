"""Sizes a vLLM engine that has the GPUs to itself, and no trainer beside it."""

from math import ceil
from typing import Any

from flash.config.schema import EngineConfig
from flash.errors import InputError
from flash.hardware.facts import Machine
from flash.models.facts import ModelShape
from flash.plan import memory, rules
from flash.plan.facts import Workload
from flash.plan.memory import BF16, CUDA_PROCESS, largest
from flash.plan.refusals import check_flashinfer_pin
from flash.units import gib

SLOTS = 32
USUAL_CONTEXT = 8192


def plan_serving(
    model: ModelShape, trained: Workload, machine: Machine, pins: EngineConfig
) -> dict[str, Any]:
    """Settings by their names in the `engine` section. `trained` has the lengths it must serve."""
    gpu, gpus = machine.gpu, machine.gpus
    assert gpu is not None
    if not rules.splits_evenly(model, gpus, gpus):
        raise InputError(f"{model.name}'s heads do not split over {gpus} GPUs. Change worker.gpus.")
    if model.is_quantized and gpus > 1:
        raise InputError("Flash does not split a quantized model over GPUs. Set worker.gpus=1.")
    check_flashinfer_pin(machine, pins)
    slots = pins.max_num_seqs or SLOTS
    wanted = max(USUAL_CONTEXT, trained.sequence_tokens)
    if model.short_context and trained.sequence_tokens <= model.short_context:
        wanted = model.short_context  # A longer one has other rotary frequencies.
    elif model.short_context:
        wanted = max(wanted, model.short_context + 1)
    context = pins.max_model_len or min(wanted, model.context_length or wanted)
    is_fp8 = pins.kv_cache_dtype == "fp8"
    eager = rules.enforce_eager(gpu).value if pins.enforce_eager is None else pins.enforce_eager
    weights = memory.engine_weights(model, trained.lora_parameters) // gpus
    fixed = CUDA_PROCESS + weights + memory.engine_workspace(model, slots, eager)
    room = memory.budget(gpu.memory_bytes, gpu.used_bytes) - fixed

    def cache(tokens: int, sequences: int) -> int:
        whole = memory.kv_cache(model, tokens, sequences, slots, 1 if is_fp8 else BF16)
        return ceil(whole / min(gpus, model.kv_heads))

    if cache(context, 1) > room:
        fitting = largest(2, context, lambda tokens: cache(tokens, 1) <= room)
        fix = f"Set engine.max_model_len={fitting}" if fitting else "Free the GPU"
        more = "" if model.is_quantized else ", or raise worker.gpus"
        raise InputError(
            f"Serving {model.name} with a context of {context:,} tokens needs about "
            f"{gib(fixed + cache(context, 1))}; the {gpu.name} has "
            f"{gib(gpu.memory_bytes - gpu.used_bytes)} free. {fix}{more}."
        )
    size = pins.kv_cache_memory_bytes or min(room, cache(context, slots))
    settings = {
        "max_num_seqs": slots,
        "max_model_len": context,
        "kv_cache_dtype": "auto",
        "kv_cache_memory_bytes": size,
        # With the cache sized in bytes, vLLM only checks that this share is free.
        "gpu_memory_utilization": round(min(1.0, (fixed + size) / gpu.memory_bytes), 4),
        "tensor_parallel_size": gpus,
        "max_lora_rank": rules.max_lora_rank(trained).value,
        "enforce_eager": eager,
        "attention_backend": rules.attention_backend(gpu, machine, is_fp8).value,
        "vision_attention_backend": rules.vision_attention_backend(gpu).value,
        "prefix_caching": rules.prefix_caching(model).value,
    }
    return settings | pins.model_dump(include=set(settings), exclude_none=True)

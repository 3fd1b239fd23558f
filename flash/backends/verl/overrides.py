"""What Flash tells verl, as one nested mapping."""

from operator import attrgetter
from pathlib import Path
from typing import Any

from flash.backends.verl.hydra_strings import New
from flash.backends.verl.mirrors import mirrors_of
from flash.config.algorithms import algorithm_spec
from flash.config.schema import RunConfig
from flash.data.tokenizer_folder import tokenizer_folder
from flash.engines.vllm.model_arguments import (
    FUSES_DECODING,
    LOAD_FORMAT,
    SHARES_WEIGHTS,
    model_arguments,
)
from flash.models.adapter_spec import AdapterSpec
from flash.plan.memory import prefill_tokens
from flash.plan.settings import Plan

# Compiling kernels on first use can outlast NCCL's ten minutes while other ranks wait.
NCCL_TIMEOUT_SECONDS = 3600
# Ray's default is a third of host memory. Only token ids pass through it.
RAY_OBJECT_STORE_BYTES = 1 << 30


def verl_settings(
    algorithm: str,
    config: RunConfig,
    plan: Plan,
    model_folder: Path,
    adapter: AdapterSpec,
    steps: int,
    quantized_folder: Path | None = None,
) -> dict[str, Any]:
    """Only what verl reads. The rest, `steps` among it, is for Flash's own loop."""
    derived = {f"engine.{name}": setting.value for name, setting in plan.settings.items()}
    mirrored = _mirrored(algorithm, config, derived | {"lora.rank": adapter.rank})
    model = {"path": str(quantized_folder or model_folder)}
    if (tokenizer := tokenizer_folder(model_folder)) != model_folder:
        model["tokenizer_path"] = str(tokenizer)
    optim = {"override_optimizer_config": New({"fused": True})}
    engine = {"strategy": "fsdp2", "ulysses_sequence_parallel_size": 1}
    if not algorithm_spec(algorithm).generates:
        return mirrored | {"model": model, "optim": optim, "engine": engine}
    # Without use_dynamic_bsz, verl refuses a config that gives it no micro-batch size.
    actor = {"strategy": "fsdp2", "use_dynamic_bsz": True, "fsdp_config": engine, "optim": optim}
    of_the_model = model_arguments(model_folder, adapter)
    if adapter.base_quantization != "none" and plan.engine.share_weights:
        of_the_model["linear_backend"] = "marlin"  # The one layout that the trainer reads.
    return mirrored | {
        "actor_rollout_ref": {
            "nccl_timeout": NCCL_TIMEOUT_SECONDS,
            "model": model,
            "actor": actor,
            "rollout": _rollout(config, plan, of_the_model),
        },
        "ray_kwargs.ray_init": New({"object_store_memory": RAY_OBJECT_STORE_BYTES}),
    }


def _mirrored(algorithm: str, config: RunConfig, derived: dict[str, Any]) -> dict[str, Any]:
    mirrored = {}
    for key, mirror in mirrors_of(algorithm).items():
        if mirror.is_read_by_verl:
            name = mirror.flash_key
            value = mirror.to_verl(derived[name] if name in derived else attrgetter(name)(config))
            if value is not None:
                mirrored[key] = New(value) if mirror.is_new else value
    return mirrored


def _rollout(config: RunConfig, plan: Plan, of_the_model: dict[str, Any]) -> dict[str, Any]:
    slots, context = plan.engine.max_num_seqs, plan.engine.max_model_len
    prefill = prefill_tokens(plan.engine.share_weights)
    return {
        "name": "vllm",
        # verl's default is random weights, to be overwritten by a full sync.
        "load_format": LOAD_FORMAT,
        "logprobs_mode": "raw_logprobs",
        "max_num_batched_tokens": max(slots, min(prefill, slots * context)),
        "cudagraph_capture_sizes": _graph_sizes(slots),
        "enable_sleep_mode": New(plan.engine.sleeps),
        "engine_kwargs.vllm": New(of_the_model | _vllm_arguments(config, plan)),
    }


def _graph_sizes(slots: int) -> list[int]:
    """A batch runs in the next larger graph. vLLM's own list is longer, and may miss the top."""
    sizes = {base << shift for base in (4, 6) for shift in range(slots.bit_length())}
    return sorted({size for size in sizes if size < slots} | {slots})


def _vllm_arguments(config: RunConfig, plan: Plan) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        # One GPU needs no worker process beside the engine's own.
        "distributed_executor_backend": "uni" if plan.engine.tensor_parallel_size == 1 else "mp",
        # Nearly all the time is decoding, which graphs speed up without a torch.compile first.
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }
    own = {SHARES_WEIGHTS: plan.engine.share_weights, FUSES_DECODING: plan.engine.fused_decoding}
    if any(own.values()):
        arguments["additional_config"] = {name: True for name, is_on in own.items() if is_on}
    if tower_backend := plan.engine.vision_attention_backend:
        # The image cache does not survive a sleep.
        arguments["mm_processor_cache_gb"] = 0
        if plan.images_per_prompt:
            arguments |= {
                "limit_mm_per_prompt": {"image": plan.images_per_prompt, "video": 0},
                "mm_processor_kwargs": config.data.image_processor_kwargs,
                # It would encode the largest images that the model takes, not the data's.
                "skip_mm_profiling": True,
            }
        else:
            arguments["language_model_only"] = True
        if tower_backend != "auto":
            arguments["mm_encoder_attn_backend"] = tower_backend
    return arguments

"""A plan's values with their types, for each part that acts on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainerSpec:
    """A default holds on the backend that has no such setting."""

    micro_batch_tokens: int
    gradient_checkpointing: bool
    packing: bool
    fused_layers: bool
    offload_activations: bool = False
    shard_trainer: bool = False
    device: str = "cuda"
    dtype: str = "bfloat16"


@dataclass(frozen=True)
class EngineSpec:
    """A default holds where the plan has no such setting: off verl, or with nothing to generate."""

    max_num_seqs: int = 0
    max_model_len: int = 0
    agent_loop_workers: int = 0
    engine_mode: str = "resident"
    share_weights: bool = False
    offload_trainer: bool = False
    tensor_parallel_size: int = 1
    single_process: bool = True
    in_process_engine: bool = False
    merge_adapter: bool = True
    """False where vLLM applies the adapter beside the weights."""
    lora_kernels: str = "vllm"
    fused_decoding: bool = False
    decode_stride: int = 1
    overlap_update: bool = False
    enforce_eager: bool = False
    kv_cache_dtype: str = "auto"
    vision_attention_backend: str | None = None
    """None for a model with no vision tower."""

    @property
    def sleeps(self) -> bool:
        return self.engine_mode == "sleep"

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype == "fp8"

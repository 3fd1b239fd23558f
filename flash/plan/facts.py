"""What the planner is told: the model's shape, the work, and the machine."""

from dataclasses import dataclass

from flash.errors import InputError
from flash.plan.gpus import Gpu


@dataclass(frozen=True)
class ModelShape:
    name: str
    parameters: int
    vocab_size: int
    context_length: int | None
    hidden_size: int
    layers: int
    attention_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    kv_values_per_token: int
    """Numbers that one attention layer caches for one token."""
    mlp_width: int
    """The feed-forward units that one token passes through, over all its experts."""
    state_bytes_per_layer: int = 0
    """What a recurrent layer keeps for one sequence, whatever its length."""
    experts: int = 0
    has_vision: bool = False
    packable: bool = True
    """Whether attention is the only way for one token to reach another."""
    fusable: bool = False
    """Whether its norms, rotary positions and feed-forward layers all have fused forms."""
    has_qk_norm: bool = False
    tower_parameters: int = 0
    """The vision tower's share of `parameters`. Measured, like the next, for a run with images."""
    tower_values_per_token: int = 0
    """What the tower holds at once, to make one of an image's tokens."""
    architecture: str = ""
    lets_vllm_attend: bool = True
    """Whether vLLM could run it through transformers' code. Remote code is taken on trust."""
    short_context: int | None = None
    """With LongRoPE, the length past which it uses other rotary frequencies."""
    mxfp4_parameters: int = 0
    """The share of `parameters` that vLLM holds in 4 bits, and the trainer in bfloat16."""

    @property
    def recurrent_layers(self) -> int:
        return self.layers - self.attention_layers

    @property
    def is_hybrid(self) -> bool:
        return self.recurrent_layers > 0


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    group_size: int
    prompt_tokens: int
    """The longest prompt, or in SFT the longest row."""
    completion_tokens: int
    """0 in SFT, which generates nothing."""
    lora_rank: int
    lora_parameters: int
    has_images: bool = False
    teacher: ModelShape | None = None
    """One that shares the student's devices."""
    mean_prompt_tokens: int | None = None
    needs_distributions: bool = False
    """Whether the loss reads more than each sampled token's own probability."""
    images_per_prompt: int = 0
    image_tokens: int = 0
    """The most images in one prompt, and the largest image. `prompt_tokens` includes images."""

    def __post_init__(self) -> None:
        if self.prompts_per_step < 1 or self.group_size < 1:
            raise InputError(
                f"A step of {self.prompts_per_step} prompts x {self.group_size} completions is "
                "empty. Set rollout.prompts_per_step and rollout.group_size to 1 or more."
            )

    @property
    def generates(self) -> bool:
        return self.completion_tokens > 0

    @property
    def sequences_per_step(self) -> int:
        return self.prompts_per_step * self.group_size

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None
    gpus: int = 1
    cpus: int = 16
    memory_bytes: int = 128 << 30
    has_flashinfer: bool = True
    """Whether it is installed, and its kernels are built or can be."""
    has_mps: bool = False
    nodes: int = 1
    """How many hosts the GPUs are spread over, evenly."""

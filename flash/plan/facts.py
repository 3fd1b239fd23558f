"""What the planner is told of the work."""

from dataclasses import dataclass

from flash.errors import InputError
from flash.models.facts import ModelShape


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
    held_out_rows: int = 0
    """Those that an evaluation submits at once."""
    runs_ahead: bool = False
    """Whether later steps' single turns are submitted beside this step's."""
    compared_sequences: int = 1
    """How many the loss compares with each other, and with a reference. They share a pass."""
    needs_reference: bool = True
    """Whether the loss compares with the starting adapter, of which a copy is then kept."""
    trains_by_group: bool = False
    """Whether a group's passes can be made before the other groups are scored."""
    groups_share_prompts: bool = False
    """Not so in episodes, where each may start in its own way."""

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

    @property
    def smallest_pass(self) -> int:
        """In tokens, with padding."""
        return self.compared_sequences * self.sequence_tokens

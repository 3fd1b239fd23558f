"""The `worker` section."""

from typing import Literal

from pydantic import Field

from flash.config.fields import Int, Section, Text


class WorkerConfig(Section):
    """Where the run executes."""

    backend: Literal["auto", "verl", "embedded"] = "auto"
    """`auto` is verl on an NVIDIA GPU, and the embedded backend elsewhere."""
    gpu: Text | None = None
    """A card from `flash gpus` to plan for. Unset: the one in this machine."""
    gpus: Int = Field(1, ge=1, le=1024)
    """How many GPUs of this machine to use."""

"""What the planner is told of a machine."""

from dataclasses import dataclass

from flash.hardware.gpus import Gpu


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


@dataclass(frozen=True)
class MeasuredMachine(Machine):
    """One whose memory was read, even if that happens to equal Machine's default."""

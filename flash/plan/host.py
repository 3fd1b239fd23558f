"""Estimates of the host memory that a run on verl takes on one node, in bytes."""

from flash.hardware.facts import Machine, MeasuredMachine
from flash.models.facts import ModelShape
from flash.plan.facts import Workload
from flash.plan.memory import BF16
from flash.units import GIB, MIB

# Private memory. Libraries and memory-mapped weights are left out, since the kernel can drop them.
GPU_PROCESS = 2 * GIB
TORCH_PROCESS = GIB // 2
REWARD_PROCESS = 100 * MIB
RAY = GIB
# torch rounds each pinned allocation up to a power of two.
PINNED_ROUNDING = 1.3


def known_memory(machine: Machine) -> int | None:
    """None for a machine elsewhere, whose `memory_bytes` is only a default."""
    is_known = isinstance(machine, MeasuredMachine) or machine.memory_bytes != Machine.memory_bytes
    return machine.memory_bytes if is_known else None


def processes(gpus: int, engines: int, reward_workers: int) -> int:
    """`engines` counts those that run in processes of their own, under Ray."""
    size = TORCH_PROCESS + gpus * GPU_PROCESS + reward_workers * REWARD_PROCESS
    if engines:
        # The loop, a vLLM worker for each GPU, and a server and a core for each engine.
        size += RAY + TORCH_PROCESS + gpus * GPU_PROCESS + 2 * engines * TORCH_PROCESS
    return size


def sharded_loading(model: ModelShape, load: Workload) -> int:
    """One rank reads the student and then the teacher. Dense weights stay memory-mapped, but
    transformers copies experts to fuse them."""
    copied = [one.parameters for one in (model, load.teacher) if one and one.experts]
    return BF16 * max(copied, default=0)


def sleeping_engines(weights_per_gpu: int, gpus: int) -> int:
    """vLLM keeps a sleeping engine's weights in pinned memory."""
    return int(PINNED_ROUNDING * weights_per_gpu * gpus)

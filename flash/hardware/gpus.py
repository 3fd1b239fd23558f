"""The catalogue of common cards."""

import re
from dataclasses import dataclass

from flash.errors import InputError, suggest
from flash.units import GIB, MIB

OLDEST_IN_CUDA_13, OLDEST_WITH_BFLOAT16 = (7, 5), (8, 0)
CPU_ADVICE = (
    "To use the CPU instead, put CUDA_VISIBLE_DEVICES= before the command, or set both "
    "worker.backend=embedded and engine.device=cpu."
)
OLD_CARD_ADVICE = (
    "To use this card, install torch's build for CUDA 12.6 (cu126) and set worker.backend=embedded."
)

UNKNOWN_CAPABILITY = (0, 0)


@dataclass(frozen=True)
class Gpu:
    key: str
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    used_bytes: int = 0
    """Held by other processes."""

    @property
    def capability_text(self) -> str:
        return "{}.{}".format(*self.capability)


# Memory is about what the driver reports, which is less than the box says. Smallest first.
CATALOGUE = {
    key: Gpu(key, name, mib * MIB, capability)
    for key, name, mib, capability in (
        ("rtx4060", "RTX 4060", 8188, (8, 9)),
        ("rtx3070", "RTX 3070", 8192, (8, 6)),
        ("rtx5070", "RTX 5070", 12227, (12, 0)),
        ("rtx4070", "RTX 4070", 12282, (8, 9)),
        ("rtx3060", "RTX 3060", 12288, (8, 6)),
        ("t4", "T4", 15360, (7, 5)),
        ("rtx5070ti", "RTX 5070 Ti", 16303, (12, 0)),
        ("rtx5080", "RTX 5080", 16303, (12, 0)),
        ("a4000", "RTX A4000", 16376, (8, 6)),
        ("rtx4080", "RTX 4080", 16376, (8, 9)),
        ("a10g", "A10G", 23028, (8, 6)),
        ("l4", "L4", 23034, (8, 9)),
        ("rtx4090", "RTX 4090", 24564, (8, 9)),
        ("rtx3090", "RTX 3090", 24576, (8, 6)),
        ("rtx5090", "RTX 5090", 32607, (12, 0)),
        ("a100-40gb", "A100 40GB", 40960, (8, 0)),
        ("l40s", "L40S", 46068, (8, 9)),
        ("a40", "A40", 46068, (8, 6)),
        ("rtx6000ada", "RTX 6000 Ada", 49140, (8, 9)),
        ("a6000", "RTX A6000", 49140, (8, 6)),
        ("h100", "H100", 81559, (9, 0)),
        ("a100", "A100 80GB", 81920, (8, 0)),
        ("h100nvl", "H100 NVL", 95830, (9, 0)),
        ("rtxpro6000", "RTX PRO 6000", 97887, (12, 0)),
        ("h200", "H200", 143771, (9, 0)),
        ("b200", "B200", 183359, (10, 0)),
    )
}


def find_gpu(name: str) -> Gpu:
    """By key or by name, in any spelling: 'rtx-4090', '4090', 'NVIDIA H100 80GB HBM3'."""
    if gpu := lookup_gpu(name):
        return gpu
    advice = suggest(name, CATALOGUE, "'flash gpus' lists the known ones.")
    raise InputError(f"Unknown GPU '{name}'. {advice}")


def lookup_gpu(name: str) -> Gpu | None:
    spelled = _plain(name)
    for gpu in CATALOGUE.values():
        step = 4 if gpu.memory_bytes < 16 * GIB else 8
        size = f"{round(gpu.memory_bytes / GIB / step) * step}gb"
        if spelled in (_plain(gpu.key), _plain(gpu.name), _plain(gpu.key) + size):
            return gpu
    return None


def _plain(name: str) -> str:
    noise = (
        r"nvidia|geforce|tesla|rtx|sxm\d?(?![0-9])|pcie|hbm\d\w*|generation|blackwell.*|[^a-z0-9]"
    )
    return re.sub(noise, "", name.lower())


def why_no_verl(gpu: Gpu, has_kernels: bool = False) -> str | None:
    """`has_kernels` says that the installed torch is known to run on the card."""
    if gpu.capability >= OLDEST_WITH_BFLOAT16:
        return None
    if gpu.capability == UNKNOWN_CAPABILITY:
        return (
            f"nvidia-smi does not report the compute capability of the {gpu.name}, which verl's "
            "plan depends on. Update the driver, or set worker.backend=embedded."
        )
    cause = (
        f"verl trains in bfloat16, which the {gpu.name} (compute capability "
        f"{gpu.capability_text}) lacks."
    )
    if has_kernels or gpu.capability >= OLDEST_IN_CUDA_13:
        return f"{cause} Set worker.backend=embedded. It has no vLLM, and trains there in float32."
    return f"{cause} Nor has the pinned torch any kernels for it. {OLD_CARD_ADVICE} {CPU_ADVICE}"

"""Gives a model's modules their fused forms."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from flash.models.fused.lora import Projections, lora_forward
from flash.models.fused.matching import are_plain, delta_inputs, is_gated_delta, is_plain_lora

Forward = Callable[..., Any]


def fuse(model: nn.Module, with_kernels: bool, rounds_first: bool = False) -> list[nn.Module]:
    """Returns the modules that it changed. Without Triton's kernels, those are the adapter's."""
    if with_kernels:
        # Triton is absent from machines that cannot run it.
        from flash.models.fused.kernel_forwards import kernel_forward
    changed = []
    adapted: Forward = partial(lora_forward, rounds_first=rounds_first)
    for module in model.modules():
        forward = adapted if is_plain_lora(module) else None
        if with_kernels:
            forward = forward or kernel_forward(module, rounds_first)
        if forward and "forward" not in vars(module):
            module.forward = MethodType(forward, module)
            changed.append(module)
        elif is_gated_delta(module) and are_plain(*delta_inputs(module)):
            # Its forward is packing's to replace, and that one looks for these.
            vars(module)["fused_inputs"] = Projections(delta_inputs(module), rounds_first)
            changed.append(module)
    return changed


def unfuse(modules: list[nn.Module]) -> None:
    for module in modules:
        delattr(module, "fused_inputs" if is_gated_delta(module) else "forward")

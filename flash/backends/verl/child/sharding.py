"""Shards a model's frozen weights over the ranks, of which only the first reads them.

transformers copies the tensors that it converts, such as a checkpoint's separate experts, so a
load on every rank would take a whole model's worth of host memory for each GPU.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from flash.models.adapted import load_base

SOURCE = 0


def load_for_sharding(folder: Path, trust_remote_code: bool) -> Any:
    """In host memory on the first rank. The others get the same modules, without values."""
    if dist.get_rank() == SOURCE:
        return load_base(folder, torch.bfloat16, trust_remote_code)
    with _NothingIsEqual():
        return load_base(folder, torch.bfloat16, trust_remote_code, torch.device("meta"))


def shard(base: Any, part: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
    """Gives every rank the first one's tensors, and splits the frozen layers within `part`.

    The adapter stays whole. A GPU holds one whole layer at a time, which the host then frees.
    """
    _tie_as_source(base)
    adapter = {weight for weight in base.parameters() if weight.requires_grad}
    layers = [layer for layer in part.modules() if type(layer).__name__ in base._no_split_modules]
    in_layers = {tensor for layer in layers for tensor in _tensors(layer)}
    _broadcast([tensor for tensor in _tensors(base) if tensor not in in_layers], device)
    del in_layers  # It would keep every layer whole.
    for layer in layers:
        _broadcast(_tensors(layer), device)
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=adapter)


def _tensors(module: nn.Module) -> list[Tensor]:
    """With the buffers that a state dict leaves out, such as rotary frequencies."""
    return [t for t in (*module.parameters(), *module.buffers()) if not isinstance(t, DTensor)]


def _broadcast(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Each tensor keeps its identity, by which the adapter and tied weights are known."""
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, empty)
        else:
            tensor.data = tensor.data.to(device).contiguous()
        dist.broadcast(tensor.data, SOURCE)


class _NothingIsEqual(TorchFunctionMode):
    """Where a checkpoint stores both of two tied weights, transformers compares their values,
    which meta tensors lack. They are left apart, for `_tie_as_source`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return False if func is torch.equal and args[0].is_meta else func(*args, **(kwargs or {}))


def _tie_as_source(base: nn.Module) -> None:
    first = {weight: name for name, weight in base.named_parameters()}
    named = base.named_parameters(remove_duplicate=False)
    ties = [{name: first[weight] for name, weight in named if first[weight] != name}]
    dist.broadcast_object_list(ties, SOURCE)
    for name, original in ties[0].items():
        owner, _, attribute = name.rpartition(".")
        setattr(base.get_submodule(owner), attribute, base.get_parameter(original))

"""The base weights with the adapter added in, for an engine that then samples at full speed."""

from collections.abc import Callable, Iterable, Iterator
from random import Random

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from flash.errors import RunError

DROPPED_BITS = 1 << 16
Weights = Iterable[tuple[str, Tensor]]


class Merger:
    def __init__(self, base: nn.Module, seed: int) -> None:
        self._layers = {
            f"{name}.weight": layer
            for name, layer in base.named_modules()
            if isinstance(layer, LoraLayer)
        }
        self._adapter = [weight for weight in base.parameters() if weight.requires_grad]
        self._random = torch.Generator(self._adapter[0].device).manual_seed(seed)
        self._seeds = Random(seed)

    def deliver(self, load: Callable[[Weights], Weights]) -> None:
        """`load` takes the weights, and returns all that the engine then holds. An engine may pass
        over a name in silence, so one layer of each kind is read back."""
        witnesses = {}

        def watched() -> Iterator[tuple[str, Tensor]]:
            for name, weight in self.weights():
                witnesses[name.split(".")[-2]] = name, weight
                yield name, weight

        held = dict(load(watched()))
        absent = [name for name, weight in witnesses.values() if not _is_held(name, weight, held)]
        if absent or not witnesses:
            raise RunError(
                f"The engine did not take the adapter's {[*absent, 'weights'][0]}, and would "
                "sample without it. Set engine.merge_adapter=false."
            )

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """By their names in the model's checkpoint, one at a time."""
        # Given Parameters, torch would launch a kernel for each.
        if not torch.nn.utils.get_total_norm([one.detach() for one in self._adapter]).isfinite():
            raise RunError("The adapter's weights are not finite. Lower train.learning_rate.")
        return ((name, self._merge(layer)) for name, layer in self._layers.items())

    @torch.no_grad()
    def _merge(self, layer: LoraLayer) -> Tensor:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        weight, scale = layer.base_layer.weight.to(down.device), layer.scaling["default"]
        factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        if weight.is_cuda and weight.dtype == torch.bfloat16:
            # Triton is absent from machines that cannot run it.
            from flash.models.merge_kernel import merged

            return merged(weight, *factors, scale, self._seeds.getrandbits(31))
        exact = weight.to(torch.float32, copy=True)
        return round_at_random(exact.addmm_(*factors, alpha=scale), self._random)


def _is_held(name: str, weight: Tensor, held: dict[str, Tensor]) -> bool:
    """Engines rename, stack and transpose weights. This looks for each row in the same block."""

    def block(name: str) -> list[str]:
        return [part for part in name.split(".") if part.isdigit()]

    def checksums(matrix: Tensor) -> Tensor:
        return matrix.to(torch.bfloat16).view(torch.int16).sum(1)

    near = [one for n, one in held.items() if block(n) == block(name) and one.dim() == 2]
    rows = torch.cat([checksums(one) for one in near or [weight[:0]]])
    return any(torch.isin(checksums(turned), rows).all() for turned in (weight, weight.T))


def round_at_random(exact: Tensor, random: torch.Generator) -> Tensor:
    """fp32 to bfloat16, right on average. It overwrites its input.

    Rounding to the nearest would erase every change under half a bfloat16 step, which early in
    training is nearly all of them.
    """
    bits = exact.view(torch.int32)
    bits += torch.empty_like(bits).random_(DROPPED_BITS, generator=random)
    bits &= -DROPPED_BITS
    return exact.to(torch.bfloat16)

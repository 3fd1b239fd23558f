"""The base weights with the adapter added in, for an engine that then samples at full speed."""

from collections.abc import Iterator

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from flash.errors import RunError

DROPPED_BITS = 1 << 16


class Merger:
    def __init__(self, base: nn.Module, seed: int) -> None:
        self._layers = {
            f"{name}.weight": layer
            for name, layer in base.named_modules()
            if isinstance(layer, LoraLayer)
        }
        self._adapter = [weight for weight in base.parameters() if weight.requires_grad]
        self._random = torch.Generator(self._adapter[0].device).manual_seed(seed)

    @property
    def names(self) -> list[str]:
        return list(self._layers)

    def weights(self, names: list[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """By their names in the model's checkpoint, one at a time."""
        if not torch.nn.utils.get_total_norm(self._adapter).isfinite():
            raise RunError("The adapter's weights are not finite. Lower train.learning_rate.")
        return ((name, self._merge(self._layers[name])) for name in names or self._layers)

    @torch.no_grad()
    def _merge(self, layer: LoraLayer) -> Tensor:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        exact = layer.base_layer.weight.to(down.device).to(torch.float32, copy=True)
        factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
        return round_at_random(exact.addmm_(*factors, alpha=layer.scaling["default"]), self._random)


def round_at_random(exact: Tensor, random: torch.Generator) -> Tensor:
    """fp32 to bfloat16, right on average. It overwrites its input.

    Rounding to the nearest would erase every change under half a bfloat16 step, which early in
    training is nearly all of them.
    """
    bits = exact.view(torch.int32)
    bits += torch.empty_like(bits).random_(DROPPED_BITS, generator=random)
    bits &= -DROPPED_BITS
    return exact.to(torch.bfloat16)

"""Frozen linear layers and their adapters, in as few products as they allow."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from flash.models.quantized.linear import QuantizedLinear

Saved = Sequence[Tensor]
"""The inputs, their product with the stacked As, those As, and each B. Empty without an adapter."""


class Projections:
    """Layers that read one input. Autograd's functions call these two passes from their own.

    peft and vLLM round the base's product before they add the adapter's, which in bfloat16 erases
    much of a small update. Merged weights keep it. `rounds_first` does as the former do.
    """

    def __init__(self, layers: Sequence[Any], rounds_first: bool) -> None:
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self._places = [n for n, layer in enumerate(layers) if isinstance(layer, LoraLinear)]
        self._adapted, self._rounds_first = [layers[n] for n in self._places], rounds_first
        self._downs = [layer.lora_A["default"].weight for layer in self._adapted]
        self._ups = [layer.lora_B["default"].weight for layer in self._adapted]
        # An adapter has one rank and one scale.
        self._scale = self._adapted[0].scaling["default"] if self._adapted else 0
        self.factors: list[nn.Parameter] = [*self._downs, *self._ups]
        first = self._bases[0]
        self.dtype = first.compute_dtype if type(first) is QuantizedLinear else first.weight.dtype

    def forward(self, inputs_TI: Tensor) -> tuple[list[Tensor], Saved]:
        saved: Saved = ()
        factors: dict[int, tuple[Tensor, Tensor]] = {}
        if self._adapted and not self._adapted[0].disable_adapters:
            down_RI = torch.cat(self._downs) if len(self._downs) > 1 else self._downs[0]
            down_RI, ups = down_RI.to(self.dtype), [up.to(self.dtype) for up in self._ups]
            low_TR = inputs_TI.new_empty(inputs_TI.shape[0], down_RI.shape[0])
            low_TR.addmm_(inputs_TI, down_RI.T, beta=0, alpha=self._scale)
            pairs = zip(self._each(low_TR, 1), ups, strict=True)
            factors = dict(zip(self._places, pairs, strict=True))
            saved = inputs_TI, low_TR, down_RI, *ups
        return [self._output(n, inputs_TI, factors.get(n)) for n in range(len(self._bases))], saved

    def backward(
        self, saved: Saved, slopes: Sequence[Tensor], wants_inputs: bool = True
    ) -> tuple[Any, list[Tensor | None]]:
        """From each output's slope, that of the inputs and those of `factors`."""
        slope_TI = None
        factors: list[Tensor | None] = [None] * len(self.factors)
        if saved:
            inputs_TI, low_TR, down_RI, *ups = saved
            slope_TR, own = torch.empty_like(low_TR), [slopes[n] for n in self._places]
            for part_TR, slope_TO, up_OR in zip(self._each(slope_TR, 1), own, ups, strict=True):
                part_TR.addmm_(slope_TO, up_OR, beta=0, alpha=self._scale)
            factors = [*self._each(fp32_product(slope_TR.T, inputs_TI), 0)]
            factors += map(fp32_product, [slope_TO.T for slope_TO in own], self._each(low_TR, 1))
            slope_TI = torch.mm(slope_TR, down_RI) if wants_inputs else None
        for n, slope_TO in enumerate(slopes if wants_inputs else ()):
            if slope_TI is None:
                slope_TI = torch.mm(slope_TO, self._weight(n))
            else:
                slope_TI.addmm_(slope_TO, self._weight(n))
        return slope_TI, factors

    def _output(self, n: int, inputs_TI: Tensor, factors: tuple[Tensor, Tensor] | None) -> Tensor:
        """A disabled adapter's is by the same product as one of zeros, and so has the same bits."""
        weight_OI, bias_O = self._weight(n), self._bases[n].bias
        if self._rounds_first or n not in self._places:
            outputs_TO = nn.functional.linear(inputs_TI, weight_OI, bias_O)
            return outputs_TO.addmm_(factors[0], factors[1].T) if factors else outputs_TO
        outputs_TO = inputs_TI.new_empty(inputs_TI.shape[0], weight_OI.shape[0])
        # Halved and doubled, because with a beta of 1 cuBLAS rounds first on an H100.
        if factors:
            outputs_TO.addmm_(factors[0], factors[1].T, beta=0, alpha=0.5)
        else:
            outputs_TO.zero_()
        outputs_TO.addmm_(inputs_TI, weight_OI.T, beta=2)
        return outputs_TO if bias_O is None else outputs_TO.add_(bias_O)

    def _weight(self, n: int) -> Tensor:
        """Never kept, since it may be sharded, offloaded or packed between two uses."""
        base = self._bases[n]
        return base.dequantized(self.dtype) if type(base) is QuantizedLinear else base.weight

    def _each(self, stacked: Tensor, dim: int) -> Sequence[Tensor]:
        return stacked.chunk(len(self._ups), dim) if len(self._ups) > 1 else (stacked,)


def lora_forward(layer: Any, inputs: Tensor, rounds_first: bool = False) -> Tensor:
    """Stands in for the forward of peft's Linear."""
    return project(Projections([layer], rounds_first), inputs)


def project(layer: Projections, inputs: Tensor) -> Tensor:
    (outputs_TO,) = project_each(layer, inputs.reshape(-1, inputs.shape[-1]))
    return outputs_TO.view(*inputs.shape[:-1], -1)


def project_each(layers: Projections, inputs_TI: Tensor) -> tuple[Tensor, ...]:
    outputs: tuple[Tensor, ...] = _Project.apply(
        layers, inputs_TI.to(layers.dtype), *layers.factors
    )
    return outputs


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Projections, inputs_TI: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = layers.forward(inputs_TI)
        ctx.layers = layers
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        slope_TI, factors = ctx.layers.backward(ctx.saved_tensors, slopes, ctx.needs_input_grad[1])
        return None, slope_TI, *factors


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """On a GPU, the sums never pass through bfloat16."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()

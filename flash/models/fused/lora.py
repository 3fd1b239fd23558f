"""A frozen linear layer and its adapter as one operation."""

from typing import Any

import torch
from torch import Tensor


def lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Stands in for the forward of peft's Linear."""
    base, down, up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    inputs_TI = inputs.reshape(-1, inputs.shape[-1]).to(base.weight.dtype)
    outputs_TO: Tensor = _LoraLinear.apply(
        inputs_TI, base.weight, base.bias, down.weight, up.weight, layer.scaling["default"]
    )
    return outputs_TO.view(*inputs.shape[:-1], -1)


class _LoraLinear(torch.autograd.Function):
    """The adapter's product is written first, and the large product adds itself to it. That hides
    the sum inside a product that is bound by arithmetic, where peft makes three more passes."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs_TI: Tensor,
        weight_OI: Tensor,
        bias_O: Tensor | None,
        down_RI: Tensor,
        up_OR: Tensor,
        scale: float,
    ) -> Tensor:
        down_RI, up_OR = down_RI.to(inputs_TI.dtype), up_OR.to(inputs_TI.dtype)
        low_TR = torch.mm(inputs_TI, down_RI.T).mul_(scale)
        outputs_TO = torch.nn.functional.linear(low_TR, up_OR, bias_O)
        ctx.save_for_backward(inputs_TI, weight_OI, down_RI, up_OR, low_TR)
        ctx.scale = scale
        return outputs_TO.addmm_(inputs_TI, weight_OI.T)

    @staticmethod
    def backward(ctx: Any, slope_TO: Tensor) -> tuple[Tensor | None, ...]:
        inputs_TI, weight_OI, down_RI, up_OR, low_TR = ctx.saved_tensors
        slope_TR = torch.mm(slope_TO, up_OR).mul_(ctx.scale)
        slope_TI = None
        if ctx.needs_input_grad[0]:
            slope_TI = torch.mm(slope_TR, down_RI).addmm_(slope_TO, weight_OI)
        slope_RI, slope_OR = fp32_product(slope_TR.T, inputs_TI), fp32_product(slope_TO.T, low_TR)
        return slope_TI, None, None, slope_RI, slope_OR, None


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """On a GPU, the sums never pass through bfloat16."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()

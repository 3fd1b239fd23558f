"""A gated MLP, and all that leads up to attention, as one step of autograd each.

The CPU takes longer over a step than the GPU does over a short pass's share of it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash.models.fused.attention import Attention, can_attend
from flash.models.fused.lora import Projections, project
from flash.models.fused.operations import gate, gate_backward, rms_norm, rotate


class FusedMlp:
    def __init__(self, mlp: Any, rounds_first: bool) -> None:
        self.gate_up = Projections([mlp.gate_proj, mlp.up_proj], rounds_first)
        self.down = Projections([mlp.down_proj], rounds_first)

    def __call__(self, _: Any, x: Tensor) -> Tensor:
        inputs_TH = x.reshape(-1, x.shape[-1]).to(self.down.dtype)
        outputs_TH: Tensor = _Mlp.apply(self, inputs_TH, *self.gate_up.factors, *self.down.factors)
        return outputs_TH.view(*x.shape[:-1], -1)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: FusedMlp, inputs_TH: Tensor, *_: Tensor) -> Tensor:
        (gates_TM, values_TM), before = mlp.gate_up.forward(inputs_TH)
        (outputs_TH,), after = mlp.down.forward(gate(gates_TM, values_TM))
        ctx.mlp, ctx.middle = mlp, len(before)
        ctx.save_for_backward(gates_TM, values_TM, *before, *after)
        return outputs_TH

    @staticmethod
    def backward(ctx: Any, slope_TH: Tensor) -> tuple[Tensor | None, ...]:
        (gates_TM, values_TM, *saved), mlp = ctx.saved_tensors, ctx.mlp
        slope_TM, after = mlp.down.backward(saved[ctx.middle :], [slope_TH])
        slopes = gate_backward(gates_TM, values_TM, slope_TM, into=slope_TM)
        slope, before = mlp.gate_up.backward(saved[: ctx.middle], slopes, ctx.needs_input_grad[1])
        return None, slope, *before, *after


class FusedAttention:
    """For packed sequences. Any other call goes to `plain`."""

    def __init__(
        self, layer: Any, window: int | None, plain: Callable[..., Any], rounds_first: bool
    ) -> None:
        self.heads = Projections([layer.q_proj, layer.k_proj, layer.v_proj], rounds_first)
        self.norms = (layer.q_norm, layer.k_norm) if hasattr(layer, "q_norm") else ()
        self._output = Projections([layer.o_proj], rounds_first)
        self._window, self._plain = window, plain

    def __call__(self, layer: Any, *given: Any, **named: Any) -> Any:
        if given or "packing" not in named:
            return self._plain(layer, *given, **named)
        inputs_1TH, (cos, sin) = named["hidden_states"], named["position_embeddings"]
        inputs_TH = inputs_1TH.flatten(0, 1).to(self.heads.dtype)
        angles = cos.contiguous(), sin.contiguous()
        heads = _Heads.apply(self, inputs_TH, angles, *self.heads.factors)
        if self._window is None and can_attend(heads[0]):
            attended = Attention.apply(*heads, named["packing"].spans, layer.scaling)
        else:
            attended = named["packing"].attend(*heads, layer.scaling, self._window)
        return project(self._output, attended.reshape(1, len(inputs_TH), -1)), None


class _Heads(torch.autograd.Function):
    """Queries, keys and values, each as [tokens, heads, dim]."""

    @staticmethod
    def forward(
        ctx: Any, layer: FusedAttention, inputs_TH: Tensor, angles: Sequence[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, saved = layer.heads.forward(inputs_TH)
        *turned, value = (x.unflatten(1, (-1, angles[0].shape[-1])) for x in outputs)
        ctx.layer, ctx.angles = layer, angles
        ctx.save_for_backward(*turned[: len(layer.norms)], *saved)
        for n, norm in enumerate(layer.norms):
            turned[n] = rms_norm(turned[n], norm.weight, norm.variance_epsilon)
        return *(rotate(x, angles) for x in turned), value

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        saved, layer = ctx.saved_tensors, ctx.layer
        slopes = [*(rotate(x, ctx.angles, is_backward=True) for x in given[:2]), given[2]]
        for n, norm in enumerate(layer.norms):
            slopes[n] = rms_norm(saved[n], norm.weight, norm.variance_epsilon, slopes[n])
        slope_TH, factors = layer.heads.backward(
            saved[len(layer.norms) :], [x.flatten(1) for x in slopes], ctx.needs_input_grad[1]
        )
        return None, slope_TH, None, *factors

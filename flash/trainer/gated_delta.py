"""Qwen3.5's gated-delta layer over packed sequences.

transformers inverts each chunk's matrix a row at a time, and lets the state and the convolution
run on from one packed sequence into the next. Shapes are named as in delta_rule.py.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, logsigmoid, pad, rms_norm, softplus

from flash.models.fused.lora import project_each
from flash.models.fused.matching import delta_inputs
from flash.models.recompute import recomputed
from flash.trainer.chunks import CHUNK, Chunks, cut
from flash.trainer.delta_rule import DeltaRule
from flash.trainer.packed_attention import Packing

NORM_EPSILON = 1e-6
# Past this many slots for each token, a layer would keep more than the plan allows for it.
MOST_SLOTS_KEPT = 1.5


def packed_forward(
    layer: Any, hidden_states: Tensor, packing: Packing | None = None, **options: Any
) -> Any:
    """Stands in for the layer's forward. Sampling and padded batches still get the layer's own."""
    if packing is None:
        return type(layer).forward(layer, hidden_states, **options)
    boundaries = (tuple(packing.boundaries), tuple(packing.seen_boundaries))
    chunks = cut(*boundaries, layer.conv_kernel_size - 1, hidden_states.device)
    hidden = hidden_states.squeeze(0)
    if fused := getattr(layer, "fused_inputs", None):
        *projected, gates = project_each(fused, hidden)
    else:
        *projected, gates = (linear(hidden) for linear in delta_inputs(layer))
    mix = partial(_mix, layer, chunks)
    if chunks.is_token_NC.numel() > MOST_SLOTS_KEPT * len(hidden):
        mix = partial(recomputed, mix)
    with torch.autocast(hidden.device.type, enabled=False):
        mixed = mix(*projected)
    return layer.out_proj(layer.norm(mixed, gates.view_as(mixed)).view(1, len(hidden), -1))


def _mix(layer: Any, chunks: Chunks, joined: Tensor, rates: Tensor, strengths: Tensor) -> Tensor:
    """From the projections of each token to its [value heads, V]."""
    count, heads, width = len(chunks.windows_NW), layer.num_k_heads, layer.head_k_dim
    # Padded by a row, for the zeros before a sequence's start.
    windows = pad(joined, (0, 0, 0, 1)).index_select(0, chunks.windows_NW.flatten())
    windows = windows.view(count, -1, layer.conv_dim).mT.contiguous()
    convolved = conv1d(windows, layer.conv1d.weight.to(joined.dtype), groups=layer.conv_dim)
    query, key, value = layer.act(convolved).split([layer.key_dim] * 2 + [layer.value_dim], 1)

    def normed(vectors: Tensor, gain: Tensor | None = None) -> Tensor:
        vectors_NHCK = vectors.view(count, heads, width, CHUNK).mT.contiguous()
        return rms_norm(vectors_NHCK, [width], gain, NORM_EPSILON / width).flatten(0, 1)

    def by_chunk(values: Tensor, spare: float) -> Tensor:
        slots = values.new_full((count * CHUNK, values.shape[1]), spare)
        slots.index_copy_(0, chunks.slots_T, values)
        return slots.view(count, CHUNK, -1).mT.contiguous().view(count * heads, -1, CHUNK, 1)

    log_decay = -layer.A_log.float().exp() * softplus(rates.float() + layer.dt_bias)
    output_BCV: Tensor = DeltaRule.apply(
        normed(query, query.new_full((width,), width**-0.5)),
        normed(key),
        value.reshape(-1, layer.head_v_dim, CHUNK),
        by_chunk(log_decay, 0),
        by_chunk(logsigmoid(strengths.float()), -torch.inf),
        chunks,
    )
    by_slot = output_BCV.unflatten(0, (count, -1)).transpose(1, 2).flatten(0, 1)
    return by_slot.index_select(0, chunks.slots_T)

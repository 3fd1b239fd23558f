"""Attention over sequences packed end to end, which never crosses from one into the next."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "packed_sequences"


@dataclass(frozen=True)
class Packing:
    boundaries: list[int]
    on_device: Tensor
    longest: int

    @classmethod
    def of(cls, boundaries: list[int], device: torch.device) -> "Packing":
        longest = max(end - start for start, end in pairwise(boundaries))
        return cls(boundaries, torch.tensor(boundaries, dtype=torch.int32, device=device), longest)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and gives [1, tokens, heads, dim], as transformers expects."""
    # Under autocast, rotary embeddings and norms can leave queries and keys in fp32.
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in (key, value))
    window = sliding_window if sliding_window and sliding_window < packing.longest else None
    if query.is_cuda and query.dtype == torch.bfloat16:
        bounds, longest = packing.on_device, packing.longest
        reach = (window - 1 if window else -1, 0)
        output = varlen_attn(
            query.contiguous(),
            key.contiguous(),
            value.contiguous(),
            *(bounds, bounds, longest, longest),
            scale=scaling,
            window_size=reach,
        )
        assert isinstance(output, Tensor)
    else:
        output = torch.cat(
            [
                _one_sequence(query[start:end], key[start:end], value[start:end], scaling, window)
                for start, end in pairwise(packing.boundaries)
            ]
        )
    return output[None], None


def _one_sequence(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    visible = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).tril()
    visible = visible.triu(1 - window) if window else visible
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value, visible, scale=scale).transpose(0, 1)


AttentionInterface.register(NAME, packed_attention)

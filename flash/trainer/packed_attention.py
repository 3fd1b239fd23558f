"""Attention over sequences packed end to end, which never crosses from one into the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "packed_sequences"


@dataclass(frozen=True)
class Packing:
    """Each sequence has its own stretch of the row, and may also see a prompt in an earlier one."""

    boundaries: list[int]
    on_device: Tensor
    longest: int
    seen: Tensor | None
    """The places that each sequence sees, end to end. None if each sees only its own stretch."""
    seen_boundaries: list[int]
    seen_on_device: Tensor

    @classmethod
    def of(
        cls, boundaries: list[int], device: torch.device, seen: Sequence[np.ndarray] = ()
    ) -> "Packing":
        ends = [0, *accumulate(map(len, seen))] if seen else boundaries
        places = torch.from_numpy(np.concatenate(seen)).to(device) if ends != boundaries else None
        own, whole = torch.tensor([boundaries, ends], dtype=torch.int32, device=device)
        longest = max(end - start for start, end in pairwise(ends))
        return cls(boundaries, own, longest, places, ends, whole)

    @cached_property
    def spans(self) -> Tensor:
        """As the fused attention's kernels take them."""
        starts, lengths = np.array(self.boundaries[:-1]), np.diff(self.boundaries)
        shared = np.diff(self.seen_boundaries) - lengths
        # The first of a group holds the prompt that the others see.
        prompts = np.maximum.accumulate(np.where(shared, 0, starts))
        spans = np.stack([starts, prompts, prompts + shared, starts + lengths])
        by_token = spans.repeat(lengths, 1)
        for _, start, end, reach in spans.T:
            by_token[3, start:end] = reach
        return torch.from_numpy(by_token).to(self.on_device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Takes and gives [tokens, heads, dim]."""
        if self.seen is not None:
            key, value = key.index_select(0, self.seen), value.index_select(0, self.seen)
        window = window if window and window < self.longest else None
        if not (query.is_cuda and query.dtype == torch.bfloat16):
            own, seen = np.diff(self.boundaries).tolist(), np.diff(self.seen_boundaries).tolist()
            sequences = zip(query.split(own), key.split(seen), value.split(seen), strict=True)
            return torch.cat([_one_sequence(*one, scale, window) for one in sequences])
        # With fewer queries than keys, FlashAttention aligns the mask at their ends. torch's
        # varlen_attn wraps this operator in Python, which a short pass notices.
        output: Tensor = torch.ops.aten._flash_attention_forward.default(
            *(query.contiguous(), key.contiguous(), value.contiguous()),
            *(self.on_device, self.seen_on_device, self.longest, self.longest),
            dropout_p=0.0,
            is_causal=not window,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0,
        )[0]
        return output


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
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return packing.attend(query, key, value, scaling, sliding_window)[None], None


def _one_sequence(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    before = len(key) - len(query)
    visible = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(before)
    visible = visible.triu(before + 1 - window) if window else visible
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)


AttentionInterface.register(NAME, packed_attention)

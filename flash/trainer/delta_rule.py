"""The gated delta rule, as batched matrix products. All chunks share each one but the state's.

Names end in their shape: N chunks of C slots, H key heads that each serve G value heads, M for N
and H together, B for M and G, and the sizes K of a key and V of a value.
"""

from typing import Any

import torch
from torch import Tensor, bmm

from flash.trainer.chunks import CHUNK, Chunks


class DeltaRule(torch.autograd.Function):
    """Each token decays the state S, adds k (v - S'k)' times its strength, and reads S'q.

    Keys come with a mean square of 1, and count at unit length. Queries count at 1 / sqrt(K) of
    theirs. Decays, the inverse and the running state are in fp32, and products in the inputs'
    format. The backward pass is written out, since autograd's takes many more kernels.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query_MCK: Tensor,
        key_MCK: Tensor,
        value_BVC: Tensor,
        log_decay_MGC1: Tensor,
        log_strength_MGC1: Tensor,
        chunks: Chunks,
    ) -> Tensor:
        dtype, width = key_MCK.dtype, key_MCK.shape[2]
        total, strength = log_decay_MGC1.cumsum(2), log_strength_MGC1.exp().div_(width)
        since_start, between = total.exp(), (total - total.mT).exp_().tril_()
        until_end, decay = (
            between[:, :, -1, :, None].to(dtype),
            since_start[:, :, -1].view(-1, 1, 1),
        )

        def rounded(matrix_MGCC: Tensor, factors: Tensor) -> Tensor:
            return torch.mul(matrix_MGCC, factors, out=torch.empty_like(between, dtype=dtype))

        # What a token writes depends on what the earlier ones in its chunk wrote. The decay between
        # two tokens is the same by any path, so it is applied after the inverse.
        overlap = bmm(key_MCK, key_MCK.mT)[:, None] * strength
        identity = torch.eye(CHUNK, device=overlap.device)
        inverse = torch.linalg.solve_triangular(
            overlap.mT, identity, upper=True, unitriangular=True
        ).mT
        solved = inverse * strength.mT
        writing_BCC = rounded(solved, between).flatten(0, 1)
        erasing_MGCC = rounded(solved, since_start)
        written_BCV = bmm(writing_BCC, value_BVC.mT)
        erased_BCK = bmm(erasing_MGCC.flatten(1, 2), key_MCK).view(-1, CHUNK, width)
        left_BCK = (key_MCK[:, None] * until_end).flatten(0, 1)
        state_BKV = _carry(chunks, written_BCV, erased_BCK, left_BCK.mT, decay)

        within_BCC = rounded(between, bmm(query_MCK, key_MCK.mT)[:, None]).flatten(0, 1)
        reading_BCK = (query_MCK[:, None] * since_start.to(dtype)).flatten(0, 1)
        ctx.chunks = chunks
        ctx.save_for_backward(
            *(query_MCK, key_MCK, value_BVC, strength, since_start, until_end, decay, between),
            *(inverse, writing_BCC, erasing_MGCC, written_BCV, erased_BCK, left_BCK, state_BKV),
            *(within_BCC, reading_BCK),
        )
        return bmm(within_BCC, written_BCV).baddbmm_(reading_BCK, state_BKV)

    @staticmethod
    def backward(ctx: Any, slope_BCV: Tensor) -> tuple[Tensor | None, ...]:
        """d_x is the slope in the forward pass's x, and has its shape."""
        query, key, value, strength, since_start, until_end, decay, between, *rest = (
            ctx.saved_tensors
        )
        inverse, writing, erasing, written, erased, left, state, within, reading = rest
        dtype, heads = key.dtype, between.shape[:2]

        def by_head(values: Tensor) -> Tensor:
            return values.unflatten(0, heads)

        def rows(values: Tensor) -> Tensor:
            return values.sum(-1, dtype=torch.float32).view_as(strength)

        d_within, d_reading = bmm(slope_BCV, written.mT), bmm(slope_BCV, state.mT)
        d_written = bmm(within.mT, slope_BCV)
        d_end = _carry_back(
            ctx.chunks, bmm(reading.mT, slope_BCV), d_written, erased.mT, left, decay
        )
        d_left, d_writing = bmm(written, d_end.mT), bmm(d_written, value)
        d_erased = bmm(d_written, state.mT).neg_().view(len(key), -1, key.shape[2])
        d_erasing = bmm(d_erased, key.mT).view_as(erasing)

        d_solved = (by_head(d_writing) * between).addcmul_(d_erasing, since_start)
        # Its diagonal is the slope in the log of each strength, and the overlap's lies below it.
        both = inverse.mT @ d_solved.mul_(strength.mT) @ inverse.mT
        d_log_strength = both.diagonal(0, 2, 3)[..., None].clone()
        d_overlap = both.tril_(-1).mul_(strength).sum(1)
        d_scores = (by_head(d_within) * between).sum(1).to(dtype)
        d_query = (by_head(d_reading) * since_start.to(dtype)).sum(1).baddbmm_(d_scores, key)
        d_key = (by_head(d_left) * until_end).sum(1).baddbmm_(d_scores.mT, query)
        d_key.baddbmm_(erasing.flatten(1, 2).mT, d_erased)
        d_key.baddbmm_((d_overlap + d_overlap.mT).to(dtype), key, alpha=-1)

        # A token's decay counts in each factor that spans it: one that ends at or after the token,
        # unless it also starts there.
        pairs = (d_within * within).addcmul_(d_writing, writing).tril_(-1)
        ends = rows(pairs) - rows(pairs.mT) + rows(d_erasing * erasing) + rows(d_reading * reading)
        net = ends - rows(d_left * left)
        whole = (d_end * state).sum((1, 2), keepdim=True, dtype=torch.float32) * decay
        d_log_decay = net - net.cumsum(2) + (ends.sum(2, keepdim=True) + by_head(whole))
        return d_query, d_key, bmm(d_written.mT, writing), d_log_decay, d_log_strength, None


def _carry(
    chunks: Chunks, written_BCV: Tensor, erased_BCK: Tensor, left_BKC: Tensor, decay_B11: Tensor
) -> Tensor:
    """The one part that goes step by step. It gives the state at each chunk's start, and corrects
    what the chunk writes for that state."""
    start_BKV = left_BKC.new_empty(*left_BKC.shape[:2], written_BCV.shape[2])
    steps = _by_step(chunks, start_BKV, written_BCV, erased_BCK, left_BKC, decay_B11)
    state = torch.zeros_like(steps[0][0], dtype=torch.float32)
    heads = len(state) // chunks.counts[0]
    for index, (start, written, erased, left, decay) in enumerate(steps):
        if (parents := chunks.parents[index]) is not None:
            state = state.unflatten(0, (-1, heads)).index_select(0, parents).flatten(0, 1)
        written.baddbmm_(erased, start.copy_(state), alpha=-1)
        if index + 1 < len(steps):
            torch.addcmul(bmm(left, written), state, decay, out=state)
    return start_BKV


def _carry_back(chunks: Chunks, d_start_BKV: Tensor, *tensors: Tensor) -> Tensor:
    """Gives the slope in the state at each chunk's end, and completes that in what it writes."""
    d_end_BKV = torch.empty_like(d_start_BKV)
    steps = _by_step(chunks, d_start_BKV, d_end_BKV, *tensors)
    slope = torch.zeros_like(steps[-1][0], dtype=torch.float32)
    heads = len(slope) // chunks.counts[-1]
    for index, (d_start, d_end, d_written, erased, left, decay) in reversed([*enumerate(steps)]):
        d_written.baddbmm_(left, d_end.copy_(slope))
        if index:
            torch.addcmul(d_start.baddbmm_(erased, d_written, alpha=-1), slope, decay, out=slope)
        if (parents := chunks.parents[index]) is not None:
            earlier = slope.new_zeros(chunks.counts[index - 1], heads, *slope.shape[1:])
            slope = earlier.index_add_(0, parents, slope.unflatten(0, (-1, heads))).flatten(0, 1)
    return d_end_BKV


def _by_step(chunks: Chunks, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    heads = len(tensors[0]) // sum(chunks.counts)
    sizes = [heads * count for count in chunks.counts]
    return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))

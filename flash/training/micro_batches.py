"""Splits a batch into passes that fit memory, and lays each out as tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from flash.teachers.translation import Signal
from flash.training.backend import TrainSequence


@dataclass(frozen=True)
class TeacherTargets:
    """A span is the tokens that cover one stretch of text for student and teacher alike."""

    spans_T: Tensor
    """Each token's span. Span 0 collects the tokens that the teacher did not score."""
    logprobs_P: Tensor
    top_tokens_TK: Tensor | None
    top_logprobs_TK: Tensor | None


@dataclass
class MicroBatch:
    """Names end in their shape: R rows of width W, S sequences, T trained tokens,
    P spans and K likeliest tokens."""

    tokens_RW: Tensor
    positions_RW: Tensor
    boundaries: list[int] | None
    """Where each sequence starts and the last ends, if they are packed into one row."""
    sources_T: Tensor
    """For each trained token, the flat position that predicts it."""
    targets_T: Tensor
    owners_T: Tensor
    weights_T: Tensor
    advantages_T: Tensor
    lengths_S: Tensor
    sampler_logprobs_T: Tensor | None
    teacher: TeacherTargets | None
    old_logprobs_T: Tensor | None = None
    reference_logprobs_T: Tensor | None = None


def split(
    sequences: list[TrainSequence], budget: int, packing: bool, ranks: int = 1
) -> list[list[TrainSequence]]:
    """Groups of at most `budget` tokens, padding included."""
    longest_first = sorted(sequences, key=lambda sequence: -len(sequence.tokens))
    if not sequences:
        return []
    if packing:
        return _even_packs(longest_first, budget, ranks)
    most = ceil(len(sequences) / ranks)
    groups: list[list[TrainSequence]] = []
    while longest_first:
        rows = min(most, max(1, budget // len(longest_first[0].tokens)))
        groups.append(longest_first[:rows])
        del longest_first[:rows]
    return groups


def _even_packs(
    longest_first: list[TrainSequence], budget: int, ranks: int
) -> list[list[TrainSequence]]:
    total = sum(len(sequence.tokens) for sequence in longest_first)
    sizes = [0] * (ranks * ceil(total / (budget * ranks)))
    packs: list[list[TrainSequence]] = [[] for _ in sizes]
    for sequence in longest_first:
        emptiest = sizes.index(min(sizes))
        if sizes[emptiest] and sizes[emptiest] + len(sequence.tokens) > budget:
            emptiest = len(packs)
            sizes.append(0)
            packs.append([])
        packs[emptiest].append(sequence)
        sizes[emptiest] += len(sequence.tokens)
    return [pack for pack in packs if pack]


def lay_out(sequences: list[TrainSequence], packing: bool, device: torch.device) -> MicroBatch:
    """Padding goes on the right, where a causal model cannot see it, so it needs no mask."""
    sizes = np.array([len(sequence.tokens) for sequence in sequences])
    spans = sizes if packing else np.full_like(sizes, sizes.max())
    boundaries = np.concatenate([[0], spans.cumsum()])
    tokens = np.zeros(boundaries[-1], np.int64)
    for start, sequence in zip(boundaries, sequences, strict=False):
        tokens[start : start + len(sequence.tokens)] = sequence.tokens
    positions = np.arange(len(tokens)) - boundaries[:-1].repeat(spans)
    lengths = np.array([len(sequence.trained) for sequence in sequences])
    owners = np.arange(len(sequences)).repeat(lengths)
    trained = np.concatenate([sequence.trained for sequence in sequences]) + boundaries[owners]
    rows = 1 if packing else len(sequences)
    sampled = [s.sampler_logprobs for s in sequences if s.sampler_logprobs is not None]
    signals = [s.teacher for s in sequences if s.teacher is not None]

    def tensor(values: np.ndarray) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else torch.int64
        return torch.from_numpy(values).to(dtype).to(device)

    return MicroBatch(
        tokens_RW=tensor(tokens).view(rows, -1),
        positions_RW=tensor(positions).view(rows, -1),
        boundaries=boundaries.tolist() if packing else None,
        sources_T=tensor(trained - 1),
        targets_T=tensor(tokens[trained]),
        owners_T=tensor(owners),
        weights_T=tensor(np.array([s.weight for s in sequences], float)[owners]),
        advantages_T=tensor(np.array([s.advantage for s in sequences], float)[owners]),
        lengths_S=tensor(lengths),
        sampler_logprobs_T=tensor(np.concatenate(sampled)) if sampled else None,
        teacher=_teacher_targets(signals, tensor) if signals else None,
    )


def _teacher_targets(
    signals: list[Signal], tensor: Callable[[np.ndarray], Tensor]
) -> TeacherTargets:
    firsts = 1 + np.cumsum([0, *(len(signal.span_logprobs) for signal in signals)])
    spans = np.concatenate(
        [
            np.where(s.spans < 0, 0, s.spans + first)
            for s, first in zip(signals, firsts, strict=False)
        ]
    )
    logprobs = np.concatenate([[0.0], *(signal.span_logprobs for signal in signals)])

    def per_token(tops: list[np.ndarray | None], nothing: float) -> Tensor | None:
        rows = [top for top in tops if top is not None]
        if not rows:
            return None
        filled = np.full((len(spans), rows[0].shape[1]), nothing, rows[0].dtype)
        filled[spans > 0] = np.concatenate(rows)
        return tensor(filled)

    return TeacherTargets(
        tensor(spans),
        tensor(logprobs),
        per_token([signal.top_tokens for signal in signals], 0),
        per_token([signal.top_logprobs for signal in signals], -np.inf),
    )

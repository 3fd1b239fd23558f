"""Turns fused layers on only after seeing, on this model and device, that they change nothing."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from flash.errors import first_line
from flash.models.adapted import LanguageModel
from flash.models.fused.layers import fuse, unfuse
from flash.trainer.interface import TrainSequence
from flash.trainer.logprobs import TokenScorer
from flash.trainer.micro_batches import lay_out

LENGTH = 48
# Over so few tokens, bfloat16 alone has moved the norm by 8%. This catches gross faults.
LEAST_COSINE = 0.85
NORM_TOLERANCE = 0.3
NORM_FACTOR = 4


def enable_fusion(
    model: LanguageModel,
    scorer: TokenScorer,
    vocab_size: int,
    packing: bool,
    prose: Sequence[Sequence[int]] = (),
    rounds_first: bool = False,
) -> str | None:
    """Returns None once the layers are fused, or else why at most the adapter's are.

    Give `prose` to judge a gradient: over random tokens, bfloat16 alone can reverse SmolVLM's.
    """
    rows = [np.array(row[:LENGTH]) for row in prose if len(row) > 1]
    rows = rows or list(np.random.RandomState(0).randint(vocab_size, size=(2, LENGTH)))
    sequences = [TrainSequence(row, np.arange(1, len(row)), 1.0) for row in rows]
    batch = lay_out(sequences, packing, model.device)
    weights = [weight for weight in model.module.parameters() if weight.requires_grad]

    def outcome() -> Tensor:
        """The adapter's gradient. A teacher has none, and gives its log-probabilities."""
        logprobs_T = scorer.score(batch).logprobs_T
        if not weights:
            return logprobs_T - logprobs_T.mean()
        logprobs_T.mean().backward()
        flat = torch.cat([w.grad.flatten() for w in weights if w.grad is not None])
        model.module.zero_grad()
        return flat

    def attempt(with_kernels: bool, judge: Callable[[Tensor, Tensor], str | None]) -> str | None:
        changed, scorer.is_fused = [], with_kernels
        try:
            # A vision tower is left alone, since this probe does not pass through it.
            changed = fuse(model.language, with_kernels, rounds_first)
            problem = judge(outcome(), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton and its C compiler have errors of their own.
            problem = first_line(error)
            model.module.zero_grad()
        if problem:
            unfuse(changed)
            scorer.is_fused = False
        return problem

    expected = outcome()
    problem = attempt(model.device.type == "cuda", _difference)
    if problem and weights:
        # peft's layers round first, and would lag behind an engine that has the adapter merged.
        attempt(False, _lost_gradient)
    return problem


def _difference(found: Tensor, expected: Tensor) -> str | None:
    cosine = float(torch.cosine_similarity(found, expected, 0))
    ratio = float(found.norm() / expected.norm())
    if cosine >= LEAST_COSINE and abs(ratio - 1) <= NORM_TOLERANCE:
        return None
    return f"their result had a cosine of {cosine:.2f} to the plain one, and {ratio:.2f} its norm"


def _lost_gradient(found: Tensor, expected: Tensor) -> str | None:
    """In some models, any change of rounding turns the gradient. Only its size can be judged."""
    ratio = float(found.norm() / expected.norm())
    return None if 1 / NORM_FACTOR <= ratio <= NORM_FACTOR else "the gradient is lost"

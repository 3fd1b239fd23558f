"""What a teacher is asked and what it answers, wherever it runs."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

# Stands for minus infinity, as it does in vLLM's replies. Zero times this is not NaN.
IMPOSSIBLE = -9999.0


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    """In the teacher's vocabulary."""
    start: int
    """`tokens[start:]` are scored. At least 1, since nothing predicts the first token."""


@dataclass(frozen=True)
class Scored:
    logprobs: np.ndarray
    """float32 [T], one for each scored token."""
    top_tokens: np.ndarray | None = None
    """int32 [T, k], likeliest first."""
    top_logprobs: np.ndarray | None = None
    """float32 [T, k]."""


class Teacher(Protocol):
    def score(self, requests: list[Request], top_k: int) -> list[Scored | None]:
        """None marks a request that got no answer. A `top_k` of 0 asks for no alternatives."""

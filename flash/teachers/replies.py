"""Reads the replies of vLLM's OpenAI-compatible server, trusting nothing about their shape."""

import json
from typing import Any

import numpy as np

from flash.teachers.scoring import IMPOSSIBLE, Request, Scored

# A certain token's log-probability may round to just above zero.
_ROUNDING = 1e-3


class MalformedReply(Exception):
    """Its message completes 'the reply ...'."""


def read_scores(body: bytes, request: Request, top_k: int) -> Scored:
    rows = _scored_rows(body, request)
    tokens = request.tokens[request.start :]
    own = [_logprob(row[str(token)]) for token, row in zip(tokens, rows, strict=True)]
    logprobs = np.array(own, np.float32)
    if not top_k:
        return Scored(logprobs)
    top_tokens = np.empty((len(rows), top_k), np.int32)
    top_logprobs = np.empty((len(rows), top_k), np.float32)
    for position, row in enumerate(rows):
        if len(row) < top_k:
            raise MalformedReply(f"has fewer alternatives than opd.top_k={top_k}")
        # The prompt's own token comes first whatever its rank, and tied ranks repeat.
        pairs = [(_token(key), _logprob(entry)) for key, entry in row.items()]
        pairs.sort(key=lambda pair: -pair[1])
        top_tokens[position], top_logprobs[position] = zip(*pairs[:top_k], strict=True)
    return Scored(logprobs, top_tokens, top_logprobs)


def read_token_texts(body: bytes, request: Request) -> list[str | None]:
    """What the server takes each scored token to be, where it says."""
    pairs = zip(request.tokens[request.start :], _scored_rows(body, request), strict=True)
    texts = [_field(row, str(token), "decoded_token") for token, row in pairs]
    return [text if isinstance(text, str) else None for text in texts]


def read_models(body: bytes) -> dict[str, int | None]:
    """The served models' names, and their context lengths where given."""
    cards = _field(_parsed(body), "data")
    found = [
        (_field(card, "id"), _field(card, "max_model_len"))
        for card in (cards if isinstance(cards, list) else [])
    ]
    return {
        name: length if type(length) is int and length > 0 else None
        for name, length in found
        if isinstance(name, str)
    }


def read_error(body: bytes) -> str:
    reply = _parsed(body)
    for path in (("error", "message"), ("error",), ("message",), ("detail",)):
        if isinstance(message := _field(reply, *path), str):
            return message
    return ""


def _scored_rows(body: bytes, request: Request) -> list[dict[str, Any]]:
    choices = _field(_parsed(body), "choices")
    if not isinstance(choices, list) or len(choices) != 1:
        raise MalformedReply("is not one completion in JSON")
    rows = _field(choices[0], "prompt_logprobs")
    if not isinstance(rows, list):
        raise MalformedReply("has no prompt log-probabilities")
    if len(rows) != len(request.tokens):
        raise MalformedReply(f"scores {len(rows)} tokens where {len(request.tokens)} were sent")
    rows = rows[request.start :]
    for token, row in zip(request.tokens[request.start :], rows, strict=True):
        if _field(row, str(token)) is None:
            raise MalformedReply("scores other tokens than were sent")
    return rows


def _logprob(entry: Any) -> float:
    value = _field(entry, "logprob")
    # NaN fails the comparison too.
    if type(value) not in (int, float) or not value <= _ROUNDING:
        raise MalformedReply("holds something that is not a log-probability")
    return float(max(value, IMPOSSIBLE))


def _token(key: str) -> int:
    if not (key.isdecimal() and len(key) < 10):
        raise MalformedReply("holds something that is not a token id")
    return int(key)


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _field(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value

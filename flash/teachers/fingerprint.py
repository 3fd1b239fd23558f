"""Tells whether a server reads token ids as a tokenizer does, from one short request."""

from typing import Any

from flash.teachers.scoring import Request

_SAMPLES = 32


def sample_request(tokenizer: Any) -> Request:
    """Tokens from all over the vocabulary, since related ones agree at the start."""
    # Added tokens may lie beyond the model's embeddings.
    ordinary = sorted(set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys())
    stride = max(len(ordinary) // _SAMPLES, 1)
    tokens = [*ordinary[::stride], ordinary[-1]]
    if tokenizer.eos_token_id is not None:
        tokens.append(tokenizer.eos_token_id)
    return Request(tokens, 1)


def first_difference(tokenizer: Any, request: Request, texts: list[str | None]) -> str | None:
    for token, text in zip(request.tokens[request.start :], texts, strict=True):
        # Servers differ over leading spaces, and mend a part of a character from its context.
        theirs, ours = (text or "").strip(), tokenizer.decode([token]).strip()
        if theirs and "\ufffd" not in ours and theirs != ours:
            return f"token {token} is {theirs!r} there and {ours!r} here"
    return None

"""Keeps secrets out of everything that Flash writes or prints."""

import os
import re
from functools import cache
from typing import Any

MARK = "[redacted]"
SHORTEST_SECRET = 8
_SECRET_WORD = r"(?:token|secret|password|passwd|credentials?|(?:api|access|private)[_-]?key)"
_SECRET_VARIABLE = re.compile(rf"(?:^|_)(?:{_SECRET_WORD}|key)$", re.IGNORECASE)
_PATTERNS = (
    re.compile(r"(://)[^/\s@]+(?=@)"),
    re.compile(r"(\bBearer )(?=\S*\d)[\w.~+/=-]{8,}"),
    re.compile(r"(\b)(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,})"),
    # In a URL's query or a command's flag. Elsewhere, token=... is as likely a user's own text.
    re.compile(
        rf"((?:[?&]|--)[\w-]{{0,32}}(?:{_SECRET_WORD}|signature)=)[^\s&'\"]+", re.IGNORECASE
    ),
)


def redact(text: str) -> str:
    text = _without_known_secrets(text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MARK}", text)
    return text


def redact_values(value: Any) -> Any:
    """Redacts every string in nested plain data."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_values(item) for item in value]
    return value


def _without_known_secrets(text: str) -> str:
    for secret in environment_secrets():
        text = text.replace(secret, MARK)
    return text


@cache
def environment_secrets() -> list[str]:
    values = {value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    return sorted((v for v in values if len(v) >= SHORTEST_SECRET), key=len, reverse=True)

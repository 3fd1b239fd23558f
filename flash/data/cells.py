"""Reads single values: which are empty, which are text, and which hold JSON."""

import ast
import json
import warnings
from typing import Any


class BrokenValue(Exception):
    """What is wrong with a value. The caller knows its row and column."""


class _Spelt(float):
    """A number that Python would write otherwise than its file does, such as 1.50."""

    text: str


def read_float(text: str) -> float:
    """For JSON's `parse_float`."""
    if repr(number := float(text)) == text:
        return number
    spelt = _Spelt(number)
    spelt.text = text
    return spelt


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or value != value  # NaN, as pandas writes a gap.


def as_text(value: Any) -> str:
    """Structures are written as JSON, and numbers as their file had them."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict | _Spelt):
        return _as_json(value)
    return "" if is_empty(value) else str(value)


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_as_json(str(key))}: {_as_json(inner)}" for key, inner in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, _Spelt):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=str)


def unpacked(value: Any) -> Any:
    """The list or object that a cell spells out, as JSON or as pandas prints it; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False, parse_float=read_float)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return literal if isinstance(literal, list | dict) else value

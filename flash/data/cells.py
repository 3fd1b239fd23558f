"""Reads single values: which are empty, which are text, and which hold JSON."""

import ast
import json
import warnings
from typing import Any


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or value != value  # NaN, as pandas writes a gap.


def as_text(value: Any) -> str:
    """Numbers and structures are written as JSON writes them."""
    if isinstance(value, str):
        return value
    if is_empty(value):
        return ""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def unpacked(value: Any) -> Any:
    """The list or object that a cell spells out, as JSON or as pandas prints it; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return literal if isinstance(literal, list | dict) else value

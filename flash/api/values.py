"""Config values from Python, made into what a file would have held."""

import os
from collections.abc import Mapping
from typing import Any

Values = Mapping[str, Any]
"""By dotted key, as in {"train.steps": 50}, or by section, as in {"train": {"steps": 50}}."""
PathLike = str | os.PathLike[str]


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if type(value).__module__ == "numpy" else value

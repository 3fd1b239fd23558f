"""The built-in rewards. Each module's `load(part, key)` gives its Scorer."""

from importlib import import_module
from types import ModuleType

from flash.errors import InputError, first_line


def library(name: str, key: str, requirement: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{key}: needs {name} ({first_line(error)}). Run: pip install '{requirement}'"
        ) from None

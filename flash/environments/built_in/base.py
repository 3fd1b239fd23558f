"""What the built-ins share."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from flash.data.store import Example
from flash.environments.scorer import Pending, Scorer, attempt_each
from flash.environments.scores import Completion, Progress, as_score
from flash.errors import InputError, first_line


class Check(Scorer):
    """Calls a function with a completion's text, and the row's value for each of the columns."""

    def __init__(
        self, function: Callable[..., Any], *columns: str, optional: Sequence[str] = ()
    ) -> None:
        self._function, self._optional = function, optional
        self.required_columns = columns

    def start(
        self, example: Example, completions: Sequence[Completion], progress: Progress | None
    ) -> list[Pending]:
        cells = [example.row.get(name) for name in (*self.required_columns, *self._optional)]
        return attempt_each(lambda each: self._function(each.text, *cells), completions, as_score)


def library(name: str, key: str, requirement: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{key}: needs {name} ({first_line(error)}). Run: pip install '{requirement}'"
        ) from None

"""One part of a reward, and how its calls are made."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from flash.data.store import Example
from flash.environments.scores import CannotScore, Completion, Progress, Score, as_score
from flash.environments.user_code import user_traceback

Pending = list[Score] | Coroutine[Any, Any, list[Score]]
"""The scores of some completions, or what will give them."""


class Scorer(ABC):
    wants_groups = False
    required_columns: Sequence[str] = ()

    @abstractmethod
    def start(
        self, example: Example, completions: Sequence[Completion], progress: Progress | None
    ) -> list[Pending]:
        """Together these hold a score for each completion, in order."""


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


def attempt(call: Callable[[], Any], read: Callable[[Any], list[Score]], size: int = 1) -> Pending:
    """A plain function is called here, outside any event loop, so that it may run its own."""

    async def awaited(result: Awaitable[Any]) -> list[Score]:
        try:
            return read(await result)
        except (Exception, SystemExit) as error:
            return [_failure(error)] * size

    try:
        result = call()
        return awaited(result) if inspect.isawaitable(result) else read(result)
    except (Exception, SystemExit) as error:
        return [_failure(error)] * size


def attempt_each(
    call: Callable[[Any], Any], inputs: Sequence[Any], read: Callable[[Any], Score]
) -> list[Pending]:
    return [attempt(partial(call, each), lambda result: [read(result)]) for each in inputs]


def finish(pending: list[Pending], runner: asyncio.Runner) -> list[Score]:
    """Async calls run at the same time."""

    async def together() -> list[list[Score]]:
        return await asyncio.gather(*waiting)

    waiting = [call for call in pending if not isinstance(call, list)]
    results = iter(runner.run(together()) if waiting else [])
    return [
        score for call in pending for score in (call if isinstance(call, list) else next(results))
    ]


def _failure(error: BaseException) -> Score:
    return Score(error=str(error) if isinstance(error, CannotScore) else user_traceback(error))

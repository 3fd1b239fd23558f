"""What a user writes for an episode of several turns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

Reply = str | Sequence[Mapping[str, Any]] | None
"""A user turn's text, or whole messages."""
Result = float | Mapping[str, float | str | None] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Environment:
    """One instance plays one episode. Define the methods that you need, sync or async.

    Like a reward function, each gets the arguments that it names: `completion` (the model's last
    turn), `prompt`, `messages`, `example`, or any column.
    """

    tools: Sequence[Callable[..., Any]] = ()
    """Functions that the model may call, beside the methods marked `@tool`."""
    start: Callable[..., Reply | Awaitable[Reply]]
    """Sets the episode up. Text replaces the prompt's last turn, and messages the whole prompt."""
    reply: Callable[..., Reply | Awaitable[Reply]]
    """Answers a turn that called no tool. None ends the episode."""
    score: Callable[..., Result | Awaitable[Result]]
    """The episode's reward, however it ended."""
    close: Callable[..., Awaitable[None] | None]
    """Cleans up, also after an error."""


def tool(method: _Function) -> _Function:
    """Lets the model call this method of an Environment."""
    method.is_flash_tool = True  # type: ignore[attr-defined]
    return method

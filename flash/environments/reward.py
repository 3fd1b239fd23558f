"""Loads a reward function, gives it the arguments it names, and puts its result in one shape."""

import asyncio
import importlib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

from flash.config.paths import BUILT_IN_ENVIRONMENTS, split_environment
from flash.data.prompts import message_text
from flash.data.store import Example
from flash.environments.user_code import import_file, user_traceback
from flash.errors import InputError, suggest

PROVIDED_ARGUMENTS = ("completion", "prompt", "messages", "example")


@dataclass(frozen=True)
class Score:
    value: float | None = None
    """None when the completion could not be scored, by the reward's choice or by its error."""
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Reward:
    def __init__(self, spec: str) -> None:
        self._function = _load_function(spec)
        self._parameters = inspect.signature(self._function).parameters.values()
        self._runner = asyncio.Runner()

    @property
    def required_columns(self) -> list[str]:
        return [
            parameter.name
            for parameter in self._parameters
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in PROVIDED_ARGUMENTS
        ]

    def score(self, example: Example, completion: str) -> Score:
        try:
            result = self._call(example, completion)
            if inspect.iscoroutine(result):
                result = self._runner.run(result)
        except (Exception, SystemExit) as error:
            return Score(error=user_traceback(error))
        try:
            return _as_score(result)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return Score(
                error=f"The reward returned {result!r:.200}. It should return a finite number, "
                "a dict of finite numbers that has 'score', or None."
            )

    def _call(self, example: Example, completion: str) -> Any:
        asked = [message for message in example.messages if message["role"] == "user"]
        available = example.row | {
            "completion": completion,
            "prompt": message_text((asked or example.messages)[-1]),
            "messages": [*example.messages, {"role": "assistant", "content": completion}],
            "example": example.row,
        }
        positional = []
        named: dict[str, Any] = {}
        for parameter in self._parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(available.pop(parameter.name, parameter.default))
            elif parameter.kind is parameter.VAR_KEYWORD:
                named |= available
            elif parameter.name in available:
                named[parameter.name] = available[parameter.name]
        return self._function(*positional, **named)


def _as_score(result: Any) -> Score:
    if not isinstance(result, Mapping):
        return Score(_number(result))
    if "score" not in result:
        raise ValueError
    numbers = {str(name): _number(value) for name, value in result.items()}
    value = numbers.pop("score")
    return Score(value, {name: part for name, part in numbers.items() if part is not None})


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise ValueError
    return float(value)


def _load_function(spec: str) -> Callable[..., Any]:
    source, name = split_environment(spec)
    if source in BUILT_IN_ENVIRONMENTS:
        module = importlib.import_module(f"flash.environments.{source}")
    else:
        module = import_file(Path(source))
    own = [
        key
        for key, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and key[0] != "_"
    ]
    name = name or ("reward" if hasattr(module, "reward") or len(own) != 1 else own[0])
    function = getattr(module, name, None)
    if not callable(function) or inspect.isclass(function):
        choose = f"It defines: {', '.join(own)}. Choose one as {Path(source).name}:NAME."
        advice = suggest(name, own, choose if own else f"Add: def {name}(completion): ...")
        raise InputError(f"{source}: has no function '{name}'. {advice}")
    return function

"""Loads a reward function, gives it the arguments it names, and puts its result in one shape."""

import asyncio
import importlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from flash.config.paths import BUILT_IN_ENVIRONMENTS, split_environment
from flash.data.prompts import message_text
from flash.data.store import Example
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
            return Score(error=_user_traceback(error))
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
        module = _import_file(Path(source))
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


def _import_file(path: Path) -> ModuleType:
    # As when running a script, modules beside it can be imported.
    sys.path.insert(0, str(path.parent))
    # Under its own name where that is free, so that processes it spawns can import it too.
    name = "flash_user_environment" if path.stem in sys.modules else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        advice = "Install it beside Flash." if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(
            f"{path}:{line}: could not be loaded: {type(error).__name__}: {error}. {advice}".strip()
        ) from None
    return module


def _user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if frame.filename != __file__ and Path(frame.filename).parent.name != "asyncio"
    ]
    return "".join(report.format()).strip()

"""Keeps earlier releases' imports working, from the table beside this file."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

from flash._compat.table import ATTRIBUTES, KEYWORDS, MODULES, NAMES, PACKAGES


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MODULES or name in PACKAGES:
            return ModuleSpec(name, _MovedLoader(name, ""), is_package=name in PACKAGES)
        if name in NAMES or name in ATTRIBUTES or name in KEYWORDS:
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin:
                spec.loader = _ChangedLoader(name, spec.origin)
            return spec
        return None


class _MovedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name in MODULES:
            # The same object, so that a patch through either name reaches the code.
            module = sys.modules[self.name] = import_module(MODULES[self.name])
        _add_old_names(module, self.name)


class _ChangedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module, self.name)


def _add_old_names(module: ModuleType, old: str) -> None:
    moved = vars(module).setdefault("__moved__", {})
    moved.update(NAMES.get(old, {}))

    def find(name: str) -> Any:
        if name not in moved:
            raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
        home, _, new = moved[name].partition(":")
        return attrgetter(new or name)(import_module(home))

    vars(module)["__getattr__"] = find
    for owner, was, now in ATTRIBUTES.get(old, ()):
        setattr(getattr(module, owner), was, property(attrgetter(now)))
    for path, keywords in KEYWORDS.get(old, {}).items():
        kind, _, name = path.rpartition(".")
        holder = getattr(module, kind) if kind else module
        setattr(holder, name, _with_keywords(getattr(holder, name), keywords))


def _with_keywords(function: Callable[..., Any], keywords: dict[str, str]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **{keywords.get(k, k): v for k, v in named.items()})

    return call

"""Loads a user's file, and reports its errors without Flash's own frames."""

import asyncio
import inspect
import sys
import traceback
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from flash.errors import InputError
from flash.redact import clip
from flash.snapshot import hooks

LONGEST_ERROR = 10_000
_PLUMBING = (Path(__file__).parent, Path(asyncio.__file__).parent, Path(hooks.__file__).parent)


@cache
def import_file(path: Path) -> ModuleType:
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
    hooks.keep_later_imports(path)
    return module


def public_functions(module: ModuleType) -> list[str]:
    """The names of those that it defines itself, decorated ones included."""
    return [
        name
        for name, value in vars(module).items()
        if callable(value) and not inspect.isclass(value) and name[0] != "_"
        if getattr(value, "__module__", None) == module.__name__
    ]


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if Path(frame.filename).parent not in _PLUMBING
    ]
    return "".join(clip(part, LONGEST_ERROR) for part in report.format()).strip()

"""Makes a process take the user's modules, and the files that they read, from the snapshot.

Only the content comes from the copy. `__file__` and tracebacks name the original, so whatever the
code looks for beside itself is still there.
"""

import builtins
import io
import json
import linecache
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from tempfile import gettempdir
from types import CodeType
from typing import Any

from flash.snapshot.files import SCRIPT_SUFFIXES, is_local
from flash.snapshot.imports import keep_with_imports
from flash.snapshot.store import Snapshot

VARIABLE = "FLASH_SNAPSHOT"
_open, _get_code = io.open, SourceFileLoader.get_code
_hooks: "_Hooks | None" = None


def install(snapshot: Snapshot | None) -> None:
    global _hooks
    os.environ.pop(VARIABLE, None)
    if snapshot and not _hooks:
        os.environ[VARIABLE] = json.dumps(vars(snapshot), default=str)
        _hooks = _Hooks(snapshot)
        _hooks.install()


def install_inherited() -> None:
    """In a Python that one of the user's processes has started."""
    if values := json.loads(os.environ.get(VARIABLE, "{}")):
        since = values.pop("since")
        install(Snapshot(**{name: Path(path) for name, path in values.items()}, since=since))


def installed() -> Snapshot | None:
    return _hooks.snapshot if _hooks else None


def keep_later_imports(file: Path) -> None:
    """Once a file is loaded, sys.path shows where the imports inside its functions will lead."""
    if _hooks:
        keep_with_imports(_hooks.snapshot, file, _hooks.own_search_path())


class _Hooks:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._first_path = snapshot, set(sys.path)
        self._written: set[Path] = set()
        self._not_copied: set[Path] = set()
        self._own = (f"{snapshot.folder.parent}/", f"{snapshot.private}/")
        places = (snapshot.root, snapshot.working_folder)
        self._project = {one for place in places for one in (place, place.resolve())} - {Path("/")}

    def install(self) -> None:
        with suppress(OSError):
            os.chdir(self.snapshot.working_folder)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        # On the class, since code also makes its own loaders, as spec_from_file_location does.
        SourceFileLoader.get_code = lambda loader, name: self._code(loader, name)  # type: ignore[assignment,method-assign,arg-type]
        builtins.open = io.open = self._open
        sys.addaudithook(self._audit)

    def own_search_path(self) -> list[Path]:
        """Without the libraries that are installed as editable, which may be large."""
        paths = ((entry, _absolute(entry)) for entry in sys.path if isinstance(entry, str))
        return [p for entry, p in paths if entry not in self._first_path or self._is_in_project(p)]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """Finds a module whose original has been deleted or renamed."""
        entries, namespace = [one for one in path or sys.path if isinstance(one, str)], []
        for index, entry in enumerate(entries):
            if not is_local(stem := _absolute(entry) / name.rpartition(".")[2]):
                continue
            for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if self.snapshot.holds(file):
                    earlier = PathFinder.find_spec(name, entries[:index])
                    is_hidden = earlier and earlier.loader
                    return None if is_hidden else spec_from_file_location(name, file)
            namespace += [str(stem)] * self.snapshot.holds_folder(stem)
        if not namespace or PathFinder.find_spec(name, path):
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = namespace
        return spec

    def _code(self, loader: SourceFileLoader, name: str) -> CodeType | None:
        path = _absolute(loader.path)
        if not is_local(path) or self._is_generated(path):
            return _get_code(loader, name)
        with _open(self.snapshot.keep_code(path), "rb") as file:
            source = file.read()
        code = loader.source_to_code(source, loader.path)
        # Without a date, linecache never reads the original in their place.
        lines = io.StringIO(decode_source(source)).readlines()
        linecache.cache[loader.path] = (len(source), None, lines, loader.path)
        return code

    def _is_generated(self, path: Path) -> bool:
        """A reward may write the model's answer to a file, and import that."""
        if path in self._written:
            return True
        is_temporary = path.is_relative_to(gettempdir()) and not self._is_in_project(path)
        return is_temporary and not (self.snapshot.holds(path) or self._is_old(path))

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **named: Any) -> Any:
        if (
            isinstance(file, str | os.PathLike)
            and set(mode) <= set("rbt")
            and "opener" not in named
        ):
            with suppress(OSError, ValueError):
                file = self._copy_to_read(_absolute(file)) or file
        return _open(file, mode, *arguments, **named)

    def _copy_to_read(self, path: Path) -> Path | None:
        if not is_local(path) or str(path).startswith(self._own) or path in self._written:
            return None
        if copy := self.snapshot.copy_of(path):
            return copy
        if path in self._not_copied or not (self._is_in_project(path) and self._is_old(path)):
            return None
        if (copy := self.snapshot.keep_data(path)) is None:
            self._not_copied.add(path)
        return copy

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            names = arguments[:1] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else ()
        elif event in ("os.rename", "os.remove"):
            # Each name has a folder's number, such as rmtree gives, or -1 for the working folder.
            half = len(arguments) // 2
            names = tuple(arguments[n] for n in range(half) if arguments[half + n] == -1)
        else:
            return
        for name in names:
            with suppress(OSError, ValueError, TypeError):  # It may be a file's number.
                self._will_write(_absolute(name))

    def _will_write(self, path: Path) -> None:
        if str(path).startswith(self._own) or not is_local(path):
            return
        if path.suffix in SCRIPT_SUFFIXES:
            self._written.add(path)
        elif self._is_in_project(path) and (self._is_old(path) or self.snapshot.holds(path)):
            self.snapshot.release(path)

    def _is_old(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_mtime < self.snapshot.since

    def _is_in_project(self, path: Path) -> bool:
        """Hidden files are not, nor a run's."""
        for folder in (path, *path.parents):
            if folder in self._project:
                return True
            if folder.name.startswith(".") or os.path.isfile(folder / "run.json"):  # noqa: PTH113
                return False
        return False


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100

"""The copied files, each found by the path of its original."""

import fcntl
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from flash.errors import InputError
from flash.snapshot.files import is_secret, without_secrets
from flash.units import MIB

LIMIT_BYTES = 64 * MIB
LARGEST_DATA_FILE = 8 * MIB
SMALLEST_DATA_SHARE = MIB // 16
"""What a data file counts for at least, which bounds their number."""
UPDATE_FLAG = "--update-code"
_PARENT, _WITHHELD = "__parent__", ".withheld"


@dataclass(frozen=True)
class Snapshot:
    """The first copy of a file stays, so every process gets the same one."""

    folder: Path
    private: Path
    """Lasts as long as the command. Code that holds a secret is copied only to here."""
    root: Path
    """The folder of the originals that `folder` stands for."""
    first_root: Path
    """Where that was when they were copied. What lies outside it may not have moved with it."""
    working_folder: Path
    since: float
    """When this command started. A file that is newer may be the code's own output."""

    def copy_of(self, original: Path) -> Path | None:
        places = (base / key for key in self._keys(original) for base in self._bases)
        return next(filter(os.path.isfile, places), None)

    def holds(self, original: Path) -> bool:
        names = (f"{key}{end}" for key in self._keys(original) for end in ("", _WITHHELD))
        return any(os.path.isfile(self.folder / name) for name in names)  # noqa: PTH113

    def holds_folder(self, original: Path) -> bool:
        return any(os.path.isdir(self.folder / key) for key in self._keys(original))  # noqa: PTH112

    def keep_code(self, original: Path) -> Path:
        """Returns its copy, which is made now if there is none yet."""
        if copy := self.copy_of(original):
            return copy
        with self._locked() as size:
            if copy := self.copy_of(original):
                return copy
            if self.holds(original):
                return self._restore(original)
            if size + original.stat().st_size > LIMIT_BYTES:
                raise InputError(
                    f"{original}: takes the run's copy of your code past {LIMIT_BYTES // MIB} MiB. "
                    "Move large values to data files, or install large libraries as packages."
                )
            key, content = self._keys(original)[0], _read(original)
            self._count(size + len(content))
            if not is_secret(original.name, content):
                return self._write(self.folder / key, content)
            self._write(self.folder / f"{key}{_WITHHELD}", "\n".join(_digests(content)).encode())
            return self._write(self._bases[1] / key, content)

    def keep_data(self, original: Path) -> Path | None:
        """Returns its copy, or None for a file that is to be read where it is."""
        if (share := max(original.stat().st_size, SMALLEST_DATA_SHARE)) > LARGEST_DATA_FILE:
            return None
        with self._locked() as size:
            if (copy := self.copy_of(original)) or self._output_mark(original).exists():
                return copy
            # Half stays free for modules that are imported late.
            if size + share > LIMIT_BYTES // 2:
                return None
            if is_secret(original.name, content := _read(original)):
                return None
            self._count(size + share)
            return self._write(self.folder / self._keys(original)[0], content)

    def release(self, original: Path) -> None:
        """A data file that the code writes is its output, which it has to read back."""
        with self._locked():
            self._output_mark(original).touch()
            if copy := self.copy_of(original):
                copy.unlink()

    def originals(self) -> dict[Path, Path]:
        """For each file of the copy, where its original is or was."""
        found = {}
        for copy in _files(self.folder):
            parts = copy.relative_to(self.folder).parts
            key = Path(*(".." if part == _PARENT else part for part in parts))
            here, there = (
                Path(os.path.normpath(root / key).removesuffix(_WITHHELD))
                for root in (self.root, self.first_root)
            )
            stayed = parts[0] == _PARENT and not here.exists() and there.exists()
            found[copy] = there if stayed else here
        return found

    def changed(self) -> list[Path]:
        """The originals that differ from their copies, or are gone."""
        return [one for copy, one in self.originals().items() if not _is_same(copy, one)]

    def edited(self) -> list[Path]:
        """Those that were changed since this command started. It reads no others."""
        found = []
        for copy, original in self.originals().items():
            with suppress(OSError):
                if original.stat().st_mtime >= self.since and not _is_same(copy, original):
                    found.append(original)
        return found

    def differs_from(self, old: "Snapshot") -> bool:
        """By content, so that a file may be renamed. `old` may also hold what was imported late."""
        ours, theirs = ({_digest(copy) for copy in _files(one.folder)} for one in (self, old))
        edited = (copy for copy, one in old.originals().items() if not _is_same(copy, one))
        return bool(ours - theirs or set(map(_digest, edited)) - ours)

    def restore_withheld(self) -> None:
        for copy, original in self.originals().items():
            if copy.suffix == _WITHHELD:
                self.keep_code(original)

    def copy_to(self, folder: Path) -> list[Path]:
        """Makes `folder` hold these files and no others. Returns those that it wrote."""
        wanted = {folder / copy.relative_to(self.folder): copy for copy in _files(self.folder)}
        for path in set(_files(folder)) - wanted.keys():
            path.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        missing = [p for p in wanted if not p.is_file() or _digest(p) != _digest(wanted[p])]
        for path in missing:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(wanted[path], draft := folder.with_name(".file.draft"))
            draft.replace(path)
        return missing

    @property
    def _bases(self) -> tuple[Path, Path]:
        return self.folder, self.private / "files"

    def _keys(self, original: Path) -> list[str]:
        """Its place in the copy, and then the one that it had before the project moved."""
        path = Path(os.path.abspath(original))  # noqa: PTH100
        keys: list[str] = []
        for root in dict.fromkeys([self.root, self.first_root]):
            # Code often resolves __file__, and so reaches the same files by another name.
            if path.is_relative_to(root):
                key = path.relative_to(root)
            elif (real := path.parent.resolve() / path.name).is_relative_to(root.resolve()):
                key = real.relative_to(root.resolve())
            else:
                key = Path(os.path.relpath(path, root))
            if not keys or keys[0].startswith(_PARENT):
                keys.append("/".join(_PARENT if part == ".." else part for part in key.parts))
        return keys

    def _restore(self, original: Path) -> Path:
        for key in self._keys(original):
            if _is_same(self.folder / f"{key}{_WITHHELD}", original):
                return self._write(self._bases[1] / key, _read(original))
        raise InputError(
            f"{original}: has changed or is gone, and the run has no copy, since it holds a "
            f"secret. Put it back, or take your code as it is now with {UPDATE_FLAG} (in flash "
            "eval, environment=FILE). An environment variable is a better place for the secret."
        )

    def _output_mark(self, original: Path) -> Path:
        return self.private / sha256(os.fsencode(self._keys(original)[0])).hexdigest()

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives the copy's size so far."""
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        with io.FileIO(self.private / "size", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            yield int(file.readall() or sum(copy.stat().st_size for copy in _files(self.folder)))

    def _count(self, size: int) -> None:
        (self.private / "size").write_text(str(size))

    def _write(self, copy: Path, content: bytes) -> Path:
        copy.parent.mkdir(parents=True, exist_ok=True)
        beside = self.folder if copy.is_relative_to(self.folder) else self._bases[1]
        with (draft := beside.with_name(".file.draft")).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(copy)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _read(path: Path) -> bytes:
    """Not through open(), which in the user's processes leads back here."""
    with io.FileIO(path) as file:
        return file.readall()


def _is_same(copy: Path, original: Path) -> bool:
    with suppress(OSError):
        if copy.suffix == _WITHHELD:
            return bool(set(_read(copy).decode().split()) & set(_digests(_read(original))))
        is_as_long = copy.stat().st_size == original.stat().st_size
        return is_as_long and _digest(copy) == _digest(original)
    return False


def _digests(content: bytes) -> list[str]:
    """With the second, a key may be replaced. What counts as one depends on the environment."""
    return [sha256(form).hexdigest() for form in (content, without_secrets(content))]


def _digest(path: Path) -> str:
    facts = path.stat()
    # Two quick writes can have the same size and date.
    digest = _remembered_digest if facts.st_size > MIB // 16 else _remembered_digest.__wrapped__
    return digest(path, (facts.st_ino, facts.st_size, facts.st_ctime_ns))


@lru_cache(maxsize=2048)
def _remembered_digest(path: Path, _version: tuple[int, int, int]) -> str:
    return sha256(_read(path)).hexdigest()

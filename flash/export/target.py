"""The folder that an export goes to. It changes only once the export is whole and checked."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flash.errors import InputError
from flash.hardware import locks
from flash.runs.directory import flush_to_disk
from flash.runs.failures import explaining_a_full_disk

MANIFEST_FILE = "flash-export.json"
_HIDDEN = ".flash-export-"


def check_target(target: Path, overwrite: bool) -> None:
    try:
        names = {path.name for path in target.iterdir()} if target.exists() else set()
    except OSError as error:
        raise InputError(f"{target}: is not a usable folder ({error.strerror}).") from None
    if foreign := names - _earlier_files(target):
        raise InputError(
            f"{target} holds {min(foreign)}, which no export wrote, and Flash will not replace "
            "it. Name a new folder."
        )
    if names and not overwrite:
        raise InputError(
            f"{target} holds an earlier export. Name a new folder, or add --overwrite."
        )


@contextmanager
def drafting(target: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to fill. Its parent takes working files, and is removed."""
    advice = "Free some space, or name a folder on another disk."
    try:
        with (
            explaining_a_full_disk(f"Nothing was exported to {target}", advice),
            _hidden_folder(target.parent) as holder,
        ):
            (draft := holder / "draft").mkdir()
            yield draft
            check_target(target, overwrite)
            _move(draft, target)
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written ({error.strerror or error}). Name another folder."
        ) from None


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    """After a kill, a shell removes it. If that died too, the next export beside it does."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock_file in list(parent.glob(f"{_HIDDEN}*/lock")):
        if not locks.is_taken(lock_file):
            shutil.rmtree(lock_file.parent, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=_HIDDEN, dir=parent, ignore_cleanup_errors=True
    ) as name:
        # Its input ends when this process does.
        command = ["/bin/sh", "-c", 'read _; rm -rf -- "$0"', name]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover,
            Path(name, "new").open("wb") as lock,
        ):
            try:
                with suppress(OSError):  # Some file systems have no locks.
                    locks.take(lock, 0)
                    Path(name, "new").rename(Path(name, "lock"))
                yield Path(name)
            finally:
                remover.kill()


def _move(draft: Path, target: Path) -> None:
    files = sorted(draft.iterdir())
    for path in files:
        path.chmod(draft.stat().st_mode & 0o666)  # safetensors writes for its owner alone.
    flush_to_disk(files)
    if not target.exists():
        draft.rename(target)
        return
    # File by file, since the folder may be a shell's current one.
    # In this order, a kill leaves no mix of two exports, and no file that the manifest lacks.
    for name in _earlier_files(target) - {MANIFEST_FILE}:
        (target / name).unlink()
    for path in sorted(files, key=lambda path: path.name != MANIFEST_FILE):
        path.replace(target / path.name)


def _earlier_files(target: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((target / MANIFEST_FILE).read_bytes())["files"]
        return {*listed, MANIFEST_FILE} & set(os.listdir(target))  # noqa: PTH208
    return set()

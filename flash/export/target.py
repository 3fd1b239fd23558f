"""The folder that an export goes to. It changes only once the export is whole and checked."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flash.errors import InputError
from flash.runs.directory import flush_to_disk

MANIFEST_FILE = "flash-export.json"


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
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as holder:
            (draft := Path(holder, "draft")).mkdir()
            yield draft
            check_target(target, overwrite)
            _move(draft, target)
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written ({error.strerror or error}). Name another folder."
        ) from None


def _move(draft: Path, target: Path) -> None:
    files = sorted(draft.iterdir())
    for path in files:
        path.chmod(draft.stat().st_mode & 0o666)  # safetensors writes for its owner alone.
    flush_to_disk(files)
    if not target.exists():
        draft.rename(target)
        return
    # File by file, since the folder may be a shell's current one.
    for name in _earlier_files(target) - {path.name for path in files}:
        (target / name).unlink()
    for path in files:
        path.replace(target / path.name)


def _earlier_files(target: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((target / MANIFEST_FILE).read_bytes())["files"]
        return {*listed, MANIFEST_FILE} & set(os.listdir(target))  # noqa: PTH208
    return set()

"""The commands that a message tells the user to run next."""

import shlex
from pathlib import Path

from flash.errors import RunError
from flash.runs.directory import RunDirectory
from flash.snapshot.store import UPDATE_FLAG

_WORTH_RESUMING = ("out_of_memory", "hang", "infrastructure", "disk_full", "user_code")


def short_path(path: Path | str) -> str:
    """Relative to the current folder if it is inside, and ready to paste into a shell."""
    path = Path(path)
    is_inside = path.is_relative_to(Path.cwd())
    return shlex.quote(str(path.relative_to(Path.cwd()) if is_inside else path))


def resume_command(run: RunDirectory) -> str:
    return f"flash runs resume {short_path(run.path)}"


def with_advice(error: RunError, run: RunDirectory) -> RunError:
    if error.kind not in _WORTH_RESUMING:
        return error
    if error.kind == "user_code":
        mended = f"To go on once you have mended your code: {resume_command(run)} {UPDATE_FLAG}"
        return RunError(f"{error}\n{mended}", error.kind)
    return RunError(f"{error}\nTo go on: {resume_command(run)}", error.kind)

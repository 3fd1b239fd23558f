"""Boils a failure down to its root cause."""

import signal
import traceback
from pathlib import Path

from flash.errors import FlashError
from flash.runs.jsonl import Record

CAUSE_LINES = 6
CAUSE_CHARACTERS = 900
_OUT_OF_MEMORY = (
    "Lower engine.micro_batch_tokens or engine.max_num_seqs, or set "
    "engine.gradient_checkpointing=true. None of them changes what is learnt."
)


def root_error(error: BaseException) -> BaseException:
    """Follows `raise from` and Ray's wrapping inward, stopping at an error of Flash's own."""
    for _ in range(20):
        inner = getattr(error, "cause", None)
        if not isinstance(inner, BaseException):
            inner = None if isinstance(error, FlashError) else error.__cause__
        if inner is None:
            break
        error = inner
    return error


def describe(error: BaseException) -> str:
    error = root_error(error)
    if isinstance(error, FlashError):
        return str(error)
    lines = f"{type(error).__name__}: {error}".strip().splitlines()
    text = "\n".join(lines[:CAUSE_LINES])[:CAUSE_CHARACTERS]
    if frames := traceback.extract_tb(error.__traceback__):
        text += f"\n  at {frames[-1].filename}:{frames[-1].lineno}"
    if isinstance(error, MemoryError) or "out of memory" in text.lower():
        text += f"\n{_OUT_OF_MEMORY}"
    return text


def explain_exit(errors: list[Record], exit_code: int, log: Path) -> str:
    """The child's own account if it left one: the first error, of which later ones are echoes."""
    if errors:
        return str(next((e for e in errors if e["explained"]), errors[0])["message"])
    if exit_code == -signal.SIGKILL:
        return "The training process was killed (SIGKILL), most often for lack of host memory."
    if exit_code < 0:
        cause = f"The training process died: {signal.strsignal(-exit_code)}."
    else:
        cause = f"The training process ended early, with exit code {exit_code}."
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - CAUSE_CHARACTERS))
        ending = file.read().decode(errors="replace").strip().splitlines()[-CAUSE_LINES:]
    return "\n  ".join([cause + " Its log ends:" * bool(ending), *ending])

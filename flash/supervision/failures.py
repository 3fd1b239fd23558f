"""Why a child ended, and whether another attempt can succeed."""

import re
import signal
from contextlib import suppress
from itertools import compress
from pathlib import Path

from flash.errors import FailureKind, RunError
from flash.runs.failures import (
    ADVICE,
    CAUSE_CHARACTERS,
    CAUSE_LINES,
    DISK_FULL,
    DISK_FULL_EXIT_CODE,
    HOST_MEMORY,
    classify_text,
)
from flash.runs.jsonl import Record
from flash.supervision.journal import is_own_line

RETRIED: tuple[FailureKind, ...] = ("out_of_memory", "hang", "infrastructure")


def lacks_host_memory(failure: RunError) -> bool:
    text = str(failure)
    return "CUDA" not in text and bool(re.search(HOST_MEMORY, text, re.IGNORECASE))


def diagnose(
    errors: list[Record], exit_code: int, log: Path, since: int = 0, host_had_memory: bool = False
) -> RunError:
    """Why a child ended, from its errors, its exit code, and its log from the offset `since`."""
    if errors:
        return _reported_failure(errors)
    if exit_code == DISK_FULL_EXIT_CODE:
        return RunError(f"The disk is full. {DISK_FULL}", "disk_full")
    if exit_code == -signal.SIGKILL and host_had_memory:
        return RunError(
            "The training process was killed (SIGKILL). The kernel does not report a lack of host "
            "memory, so another process did it.",
            "infrastructure",
        )
    if exit_code == -signal.SIGKILL:
        cause = "The training process was killed (SIGKILL), most often for lack of host memory."
        return RunError(cause, "out_of_memory")
    if exit_code < 0:
        cause = f"The training process died: {signal.strsignal(-exit_code)}."
    else:
        cause = f"The training process ended early, with exit code {exit_code}."
    # A process that native code aborted, or that torchrun outlived, leaves no other account.
    ending = _log_ending(log, since)
    kind = classify_text("\n".join(ending))
    if kind == "unknown" and (exit_code < 0 or any("Signal " in line for line in ending)):
        kind = "infrastructure"
    shown = [cause + " Its log ends:" * bool(ending), *ending[-CAUSE_LINES:]]
    return RunError("\n  ".join(shown), kind)


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory, where it says."""
    for path in (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat")):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                return int(found[1])
    return None


def _reported_failure(errors: list[Record]) -> RunError:
    """Flash's own verdict, a lack of room, or else the first error, which later ones echo."""
    failures = [
        RunError(e["message"], e.get("kind") or classify_text(e["message"])) for e in errors
    ]
    explained = list(compress(failures, (error["explained"] for error in errors)))
    verdicts = [failure for failure in explained if failure.kind != "infrastructure"]
    no_room = [failure for failure in failures if failure.kind in ADVICE]
    chosen = (verdicts or no_room or explained or failures)[0]
    if chosen.kind == "unknown" and any(f.kind == "infrastructure" for f in failures):
        chosen.kind = "infrastructure"
    return chosen


def _log_ending(log: Path, since: int) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(since, log.stat().st_size - CAUSE_CHARACTERS))
        lines = file.read(CAUSE_CHARACTERS).decode(errors="replace").strip().splitlines()
    return [line for line in lines if not is_own_line(line)]

"""Boils a failure down to its root cause, and sorts it by whether another try can succeed."""

import errno
import re
import signal
import traceback
from contextlib import suppress
from pathlib import Path

from flash.errors import FailureKind, FlashError, InputError, RunError
from flash.runs.journal import is_own_line
from flash.runs.jsonl import Record

CAUSE_LINES = 6
CAUSE_CHARACTERS = 900
DISK_FULL_EXIT_CODE = 74
"""How a child says so when it can write nothing."""
RETRIED: tuple[FailureKind, ...] = ("out_of_memory", "hang", "infrastructure")
_DISK_FULL = "Checkpoints already written are whole. Free some space, then resume the run."
_ADVICE: dict[FailureKind, str] = {
    "out_of_memory": "Lower engine.micro_batch_tokens or engine.max_num_seqs, or set "
    "engine.gradient_checkpointing=true. None of them changes what is learnt.",
    "disk_full": _DISK_FULL,
}
_HOST_MEMORY = (
    r"\bMemoryError|can(?:no|')t allocate memory|bad_alloc|node running low on memory|host memory"
)
# Matched against an error's type and text, since it may have crossed Ray or vLLM as text alone.
_SIGNS: dict[FailureKind, str] = {
    "out_of_memory": rf"{_HOST_MEMORY}|out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED"
    r"|less than desired GPU memory utilization|No available memory for the cache",
    "disk_full": r"No space left on device|Disk quota exceeded|File too large",
    "infrastructure": r"Actor(?:Died|Unavailable)Error|RayActorError|WorkerCrashedError"
    r"|(?:Node|Raylet|Owner)DiedError|ObjectLostError|EngineDeadError|Engine core init"
    r"|Dist(?:Backend|Network|Store)Error|NCCL (?:error|communicator|timeout)"
    r"|Connection(?:Reset|Refused|Aborted)?Error|Connection (?:reset|closed) by peer"
    r"|BrokenPipeError|Timeout(?:Error)?:|Address already in use|Stale file handle"
    r"|Input/output error|uncorrectable ECC|unspecified launch failure|busy or unavailable",
}


def root_error(error: BaseException) -> BaseException:
    return _causes(error)[-1]


def describe(error: BaseException) -> str:
    root = root_error(error)
    if isinstance(root, FlashError):
        return str(root)
    lines = f"{type(root).__name__}: {root}".strip().splitlines()
    text = "\n".join(lines[:CAUSE_LINES])[:CAUSE_CHARACTERS]
    if frames := traceback.extract_tb(root.__traceback__):
        text += f"\n  at {frames[-1].filename}:{frames[-1].lineno}"
    advice = _ADVICE.get(classify(error))
    return f"{text}\n{advice}" if advice else text


def classify(error: BaseException) -> FailureKind:
    causes = _causes(error)
    root = causes[-1]
    if isinstance(root, RunError):
        return root.kind
    if isinstance(root, InputError):
        return "bad_config"
    if isinstance(root, OSError) and root.errno in (errno.ENOSPC, errno.EDQUOT):
        return "disk_full"
    return classify_text("\n".join(f"{type(cause).__name__}: {cause}" for cause in causes))


def classify_text(text: str) -> FailureKind:
    found = (kind for kind, signs in _SIGNS.items() if re.search(signs, text, re.IGNORECASE))
    return next(found, "unknown")


def lacks_host_memory(failure: RunError) -> bool:
    text = str(failure)
    return "CUDA" not in text and bool(re.search(_HOST_MEMORY, text, re.IGNORECASE))


def diagnose(
    errors: list[Record], exit_code: int, log: Path, since: int = 0, host_had_memory: bool = False
) -> RunError:
    """Why a child ended, from its errors, its exit code, and its log from the offset `since`."""
    if errors:
        return _own_account(errors)
    if exit_code == DISK_FULL_EXIT_CODE:
        return RunError(f"The disk is full. {_DISK_FULL}", "disk_full")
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


def explain_exit(errors: list[Record], exit_code: int, log: Path) -> str:
    return str(diagnose(errors, exit_code, log))


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory, where it says."""
    for path in (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat")):
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", path.read_text(), re.MULTILINE):
                return int(found[1])
    return None


def _own_account(errors: list[Record]) -> RunError:
    """Flash's own verdict, a lack of room, or else the first error, which later ones echo."""
    explained, failures = [], []
    for error in errors:
        failure = RunError(error["message"], error.get("kind") or classify_text(error["message"]))
        failures.append(failure)
        if error["explained"]:
            explained.append(failure)
    verdicts = [failure for failure in explained if failure.kind != "infrastructure"]
    no_room = [failure for failure in failures if failure.kind in _ADVICE]
    chosen = (verdicts or no_room or explained or failures)[0]
    if chosen.kind == "unknown" and any(f.kind == "infrastructure" for f in failures):
        chosen.kind = "infrastructure"
    return chosen


def _causes(error: BaseException) -> list[BaseException]:
    """Follows `raise from` and Ray's wrapping inward, stopping at an error of Flash's own."""
    causes = [error]
    for _ in range(20):
        inner = getattr(error, "cause", None)
        if not isinstance(inner, BaseException):
            inner = None if isinstance(error, FlashError) else error.__cause__
        if inner is None:
            break
        causes.append(error := inner)
    return causes


def _log_ending(log: Path, since: int) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(since, log.stat().st_size - CAUSE_CHARACTERS))
        lines = file.read(CAUSE_CHARACTERS).decode(errors="replace").strip().splitlines()
    return [line for line in lines if not is_own_line(line)]

"""Boils a failure down to its root cause, and names its kind."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from flash.errors import FailureKind, FlashError, InputError, RunError
from flash.redact import clip

CAUSE_LINES = 6
CAUSE_CHARACTERS = 900
DISK_FULL_EXIT_CODE = 74
"""How a child says so when it can write nothing."""
DISK_FULL = "Checkpoints already written are whole. Free some space, then resume the run."
ADVICE: dict[FailureKind, str] = {
    "out_of_memory": "Lower engine.micro_batch_tokens or engine.max_num_seqs, or set "
    "engine.gradient_checkpointing=true. None of them changes what is learnt.",
    "disk_full": DISK_FULL,
}
HOST_MEMORY = (
    r"\bMemoryError|can(?:no|')t allocate memory|bad_alloc|node running low on memory|host memory"
)
# Matched against an error's type and text, since it may have crossed Ray or vLLM as text alone.
_SIGNS: dict[FailureKind, str] = {
    "out_of_memory": rf"{HOST_MEMORY}|out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED"
    r"|less than desired GPU memory utilization|No available memory for the cache",
    "disk_full": r"No space left on device|Disk quota exceeded|File too large"
    r"|No usable temporary directory",
    "infrastructure": r"Actor(?:Died|Unavailable)Error|RayActorError|WorkerCrashedError"
    r"|(?:Node|Raylet|Owner)DiedError|ObjectLostError|EngineDeadError|Engine core init"
    r"|Dist(?:Backend|Network|Store)Error|NCCL (?:error|communicator|timeout)"
    r"|Connection(?:Reset|Refused|Aborted)?Error|Connection (?:reset|closed) by peer"
    r"|BrokenPipeError|Timeout(?:Error)?:|Address already in use|Stale file handle"
    r"|Input/output error|uncorrectable ECC|unspecified launch failure|busy or unavailable",
}


@contextmanager
def explaining_a_full_disk(problem: str, advice: str) -> Iterator[None]:
    """safetensors, tokenizers and Arrow each report it with an error of their own."""
    try:
        yield
    except FlashError:
        raise
    except Exception as error:
        if classify(error) != "disk_full":
            raise
        raise RunError(f"{problem}: the disk is full. {advice}", "disk_full") from None


def root_error(error: BaseException) -> BaseException:
    return _causes(error)[-1]


def describe(error: BaseException) -> str:
    root = root_error(error)
    if isinstance(root, FlashError):
        return str(root)
    lines = f"{type(root).__name__}: {root}".strip().splitlines()
    text = clip("\n".join(lines[:CAUSE_LINES]), CAUSE_CHARACTERS)
    if frames := traceback.extract_tb(root.__traceback__):
        text += f"\n  at {frames[-1].filename}:{frames[-1].lineno}"
    advice = ADVICE.get(classify(error))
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

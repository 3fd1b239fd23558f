"""File locks. The system drops one when its holder dies, so none is ever stale."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

POLL_SECONDS = 0.02


def take(lock: IO[bytes], patience_seconds: float) -> bool:
    """Locks the file against everyone else, if they let go in time."""
    deadline = time.monotonic() + patience_seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)


def is_taken(path: Path) -> bool:
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

"""File locks. The system drops one when its holder dies, so none is ever stale."""

import fcntl
import json
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

POLL_SECONDS = 0.02
# A process's start time is worked out from the clock, which may since have been adjusted.
START_TOLERANCE_SECONDS = 1.5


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


def sign(lock: IO[bytes]) -> None:
    """Names this process as the holder. `lock` is unbuffered."""
    me = psutil.Process()
    identity = {"host": socket.gethostname(), "pid": me.pid, "started": me.create_time()}
    with suppress(OSError):
        lock.truncate(0)
        lock.write(json.dumps(identity).encode())


def holder(path: Path) -> psutil.Process | None:
    """The process that signed the lock, if it runs here: never another that now has its id."""
    with suppress(OSError, ValueError, KeyError, TypeError, psutil.Error):
        identity = json.loads(path.read_bytes())
        process = psutil.Process(identity["pid"])
        is_same = abs(process.create_time() - identity["started"]) < START_TOLERANCE_SECONDS
        if is_same and identity["host"] == socket.gethostname() and is_taken(path):
            return process
    return None

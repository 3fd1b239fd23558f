"""Which process owns a run. It writes its name into the run's lock."""

import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from flash.hardware.locks import is_taken

# A process's start time is worked out from the clock, which may since have been adjusted.
START_TOLERANCE_SECONDS = 1.5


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

"""The parent of a process that runs the user's code. Nothing that code starts outlives it.

Linux hands a subreaper its orphaned descendants, so one that called setsid is still found.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.5


def run(parent: int, connection: int, command: list[str]) -> int:
    """Until the command ends, the parent dies or SIGTERM comes. Returns the command's exit code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_asked_to_end = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_asked_to_end.set())
    # In a group of its own, so that code which signals its group spares this process.
    worker = subprocess.Popen(command, pass_fds=[connection], process_group=0)
    os.close(connection)

    def watch() -> None:
        while os.getppid() == parent and not is_asked_to_end.wait(POLL_SECONDS):
            pass
        _kill_descendants()

    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != worker.pid:
        pass  # An orphan, which would stay a zombie.
    with suppress(OSError):  # Where there are no subreapers.
        os.killpg(worker.pid, signal.SIGKILL)
    # Again and again, since one may start another meanwhile.
    while _kill_descendants():
        time.sleep(0.01)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    return os.waitstatus_to_exitcode(ended[1])


def _kill_descendants() -> int:
    killed = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
            killed += 1
    return killed


if __name__ == "__main__":
    code = run(int(sys.argv[1]), int(sys.argv[-1]), sys.argv[2:])
    # A signal goes as 256 less its number.
    os._exit(code % 256)

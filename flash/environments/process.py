"""A process that runs the user's code, seen from both ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from flash.errors import InputError
from flash.redact import bounded_lines, redact
from flash.snapshot import hooks
from flash.snapshot.store import Snapshot

LOAD_SECONDS = 600
EXIT_SECONDS = 2
OUTPUT_MEGABYTES = 8


class UserOutput:
    """What a pool's processes print. It goes to stderr, where it cannot end up in --json output."""

    def __init__(self, is_redacted: bool) -> None:
        """Under a supervisor, which redacts all output itself, this need not."""
        self._is_redacted, self._room = is_redacted, OUTPUT_MEGABYTES * 10**6
        self._writing = threading.Lock()

    def copy(self, output: IO[bytes]) -> None:
        with output:
            for line in bounded_lines(output):
                if not self._write(redact(line) if self._is_redacted else line):
                    break
            while output.read(1 << 16):
                pass  # The process would block on a pipe that nobody drains.

    def _write(self, line: str) -> bool:
        """Whether there is room for more."""
        with self._writing, suppress(OSError):
            if self._room > 0:
                self._room -= len(data := line.encode())
                if self._room <= 0:
                    data += (
                        f"\nYour code has printed {OUTPUT_MEGABYTES} MB, so the rest is left out. "
                        "To keep it all, write to a file.\n"
                    ).encode()
                os.write(2, data)
        return self._room > 0


class UserCodeProcess:
    def __init__(
        self, module: str, spec: object, output: UserOutput, snapshot: Snapshot | None = None
    ) -> None:
        self._spec, self._loading = spec, threading.Lock()
        self._loaded: Any = None
        self.connection, theirs = Pipe()
        subreaper = [*python_module(f"{__package__}.subreaper"), str(os.getpid())]
        self._process = subprocess.Popen(
            [*subreaper, *python_module(module), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # Out of Ctrl-C's reach.
        )
        theirs.close()
        self._copier = threading.Thread(
            target=output.copy, args=[self._process.stdout], daemon=True
        )
        self._copier.start()
        self.connection.send((spec, snapshot))

    def wait_until_loaded(self) -> Any:
        """What it says of the code that it has loaded. Refuses code that does not load."""
        with self._loading:
            try:
                if self._loaded is None and self.connection.poll(LOAD_SECONDS):
                    self._loaded = self.connection.recv()
            except (EOFError, ConnectionError):
                raise InputError(f"{self._spec}: ended its process while loading.") from None
        if self._loaded is None:
            raise InputError(f"{self._spec}: did not finish loading in {LOAD_SECONDS} s.")
        if isinstance(self._loaded, InputError):
            raise self._loaded
        return self._loaded

    def dismiss(self) -> None:
        with suppress(OSError):
            self.connection.send(None)

    def end(self, deadline: float) -> None:
        """Leaves it time to flush the files it wrote."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(deadline - time.monotonic())
        self.kill()
        self._copier.join(EXIT_SECONDS)

    def kill(self) -> int:
        """Ends it with all that it started. Returns its exit code, as subprocess would."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        code = self._process.wait()
        return code - 256 if 256 - code in range(2, signal.NSIG) else code


def end_all(processes: Sequence[UserCodeProcess], seconds: float = EXIT_SECONDS) -> None:
    for process in processes:
        process.dismiss()
    deadline = time.monotonic() + seconds
    for process in processes:
        process.end(deadline)


def python_module(name: str) -> list[str]:
    """The command that runs a module. -P keeps a user's random.py from shadowing the real one."""
    return [sys.executable, "-P", "-u", "-m", name]


def connect_to_parent() -> tuple[Connection, Any]:
    """In the worker: its connection, and what it is to load."""
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    spec, snapshot = connection.recv()
    hooks.install(snapshot)
    return connection, spec


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)

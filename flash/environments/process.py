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
from typing import Any

from flash.errors import InputError
from flash.redact import copy_redacted

LOAD_SECONDS = 600
EXIT_SECONDS = 2


class UserCodeProcess:
    def __init__(self, module: str, spec: object, redacts_output: bool) -> None:
        """Under a supervisor, which redacts all output itself, this need not."""
        self._spec, self._loading = spec, threading.Lock()
        self._loaded: Any = None
        self.connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [*python_module(module), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            # The user's prints must not end up in --json output.
            stdout=subprocess.PIPE if redacts_output else 2,
            stderr=subprocess.STDOUT,
            process_group=0,  # So that ending it also ends what it started.
        )
        theirs.close()
        self.connection.send(spec)
        self._copier: threading.Thread | None = None
        if redacts_output:
            copying = (self._process.stdout, lambda line: os.write(2, line))
            self._copier = threading.Thread(target=copy_redacted, args=copying, daemon=True)
            self._copier.start()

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
        if self._copier:
            self._copier.join(EXIT_SECONDS)

    def kill(self) -> int:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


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
    return connection, connection.recv()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)

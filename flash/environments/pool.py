"""Runs the user's reward in worker processes, so that a hang or a crash costs one sample."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Self

from flash.config.reward import RewardSpec
from flash.data.store import Example
from flash.environments.reward import PROVIDED_ARGUMENTS, Completion, Progress, Score
from flash.errors import InputError, suggest
from flash.redact import copy_redacted

LOAD_SECONDS = 600
EXIT_SECONDS = 2


class RewardPool:
    """Workers load the reward in the background from the moment the pool is made."""

    def __init__(
        self,
        spec: str | RewardSpec,
        workers: int,
        timeout_seconds: float,
        redacts_output: bool = True,
    ) -> None:
        """Under a supervisor, which redacts all output itself, the pool need not."""
        self._spec, self.timeout_seconds = spec, timeout_seconds
        self._workers = [_Worker(spec, redacts_output) for _ in range(workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(workers)
        self.progress = Progress(0, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.dismiss()
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in self._workers:
            worker.end(deadline)

    def check_columns(self, columns: Mapping[str, str | None]) -> None:
        """Refuses a reward that does not load, or names an argument that some row lacks."""
        for name in self._workers[0].required_columns():
            if name not in columns:
                known = [*PROVIDED_ARGUMENTS, *columns]
                advice = suggest(name, known, f"It can take: {', '.join(dict.fromkeys(known))}.")
                raise InputError(
                    f"{self._spec}: the reward takes '{name}', which is not a column of the "
                    f"data. {advice}"
                )
            if columns[name]:
                raise InputError(
                    f"{columns[name]}: has no '{name}', which the reward takes. "
                    "Mend the row, or give that argument a default."
                )

    def score(self, items: Sequence[tuple[Example, str | Completion]]) -> list[Score]:
        return list(self._threads.map(self._score_one, items))

    def submit(self, example: Example, completion: Callable[[], str | Completion]) -> Future[Score]:
        """Returns at once. Even the completion's text is worked out on another thread."""
        return self._threads.submit(lambda: self._score_one((example, completion())))

    def _score_one(self, item: tuple[Example, str | Completion]) -> Score:
        worker = self._idle.get()
        try:
            return worker.score((*item, self.progress), self.timeout_seconds)
        finally:
            self._idle.put(worker)


class _Worker:
    _connection: Connection
    _columns: list[str] | None

    def __init__(self, spec: str | RewardSpec, redacts_output: bool) -> None:
        self._spec, self._redacts_output, self._closed = spec, redacts_output, False
        self._copier: threading.Thread | None = None
        self._start()

    def required_columns(self) -> list[str]:
        if self._columns is None:
            try:
                loaded = self._connection.poll(LOAD_SECONDS) and self._connection.recv()
            except (EOFError, ConnectionError):
                raise InputError(f"{self._spec}: ended its process while loading.") from None
            if loaded is False:
                raise InputError(f"{self._spec}: did not finish loading in {LOAD_SECONDS} s.")
            if isinstance(loaded, InputError):
                raise loaded
            self._columns = loaded
        return self._columns

    def score(self, item: tuple[Example, str | Completion, Progress], timeout: float) -> Score:
        self.required_columns()
        try:
            self._connection.send(item)
            if self._connection.poll(timeout):
                score: Score = self._connection.recv()
                return score
            self._kill()
            error = f"The reward took over {timeout:g} s and was ended. See reward.timeout_seconds."
        except (EOFError, ConnectionError):
            error = f"The reward ended its process (exit code {self._kill()})."
        if not self._closed:
            self._start()
        return Score(error=error)

    def dismiss(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._connection.send(None)

    def end(self, deadline: float) -> None:
        """Leaves it time to flush the files it wrote."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(deadline - time.monotonic())
        self._kill()
        if self._copier:
            self._copier.join(EXIT_SECONDS)

    def _start(self) -> None:
        self._columns = None
        self._connection, theirs = Pipe()
        self._process = subprocess.Popen(
            [*python_module("flash.environments.worker"), str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            # A reward's prints must not end up in --json output.
            stdout=subprocess.PIPE if self._redacts_output else 2,
            stderr=subprocess.STDOUT,
            process_group=0,  # So that ending it also ends what it started.
        )
        theirs.close()
        self._connection.send(self._spec)
        if self._redacts_output:
            copying = (self._process.stdout, lambda line: os.write(2, line))
            self._copier = threading.Thread(target=copy_redacted, args=copying, daemon=True)
            self._copier.start()

    def _kill(self) -> int:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


def python_module(name: str) -> list[str]:
    """The command that runs a module. -P keeps a user's random.py from shadowing the real one."""
    return [sys.executable, "-P", "-u", "-m", name]

"""`--detach`: the same command, in a process that outlives the terminal."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import typer

from flash.environments.process import python_module

_waiting_command: int | None = None
"""In the detached process, a pipe to the command that started it."""


def run_detached(work: Callable[..., None], *arguments: Any) -> None:
    """Returns once the run has started. Until then, output and refusals reach this terminal."""
    reader, writer = os.pipe()
    # Over a pipe, since a command line is open to every user, and this one would be for hours.
    process = subprocess.Popen(
        [*python_module("flash.cli.detached"), str(writer)],
        stdin=subprocess.PIPE,
        pass_fds=[writer],
        start_new_session=True,
    )
    os.close(writer)
    assert process.stdin
    try:
        with process.stdin, os.fdopen(reader, "rb") as news:
            process.stdin.write(pickle.dumps((work, arguments)))
            process.stdin.close()
            has_started = news.read(1)
    except KeyboardInterrupt:
        process.terminate()
        process.wait()
        raise
    if not has_started:
        code = process.wait()
        raise typer.Exit(code if code >= 0 else 1)


def serve(pipe: int) -> None:
    global _waiting_command
    _waiting_command = pipe
    os.set_inheritable(pipe, False)
    work, arguments = pickle.load(sys.stdin.buffer)
    work(*arguments)


def is_detached() -> bool:
    return _waiting_command is not None


def leave_the_terminal() -> None:
    """From here on, the run's log is the only account."""
    assert _waiting_command is not None
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.stdout.flush()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    with suppress(BrokenPipeError):
        os.write(_waiting_command, b"!")

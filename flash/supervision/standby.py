"""Starts a backend's process, if possible before its job is ready, so that it imports meanwhile."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from flash.hardware.processes import ProcessFamily


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


_waiting: list[tuple[Launch, subprocess.Popen[bytes]]] = []


@contextmanager
def standing_by(launch: Launch) -> Iterator[None]:
    """Within this, `start` takes over the waiting process if it is given an equal launch."""
    entry = (launch, _spawn(launch))
    _waiting.append(entry)
    try:
        yield
    finally:
        if entry in _waiting:
            _dismiss(entry)


def dismiss_unless(launch: Launch) -> None:
    """Call this before writing a job: a process that waits for another launch would run it too."""
    for entry in [entry for entry in _waiting if entry[0] != launch]:
        _dismiss(entry)


def start(launch: Launch) -> subprocess.Popen[bytes]:
    for entry in _waiting:
        if entry[0] == launch:
            _waiting.remove(entry)
            return entry[1]
    return _spawn(launch)


def _dismiss(entry: tuple[Launch, subprocess.Popen[bytes]]) -> None:
    _waiting.remove(entry)
    with entry[1] as child:
        ProcessFamily(child.pid).end()


def _spawn(launch: Launch) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        launch.command,
        env=os.environ | launch.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )

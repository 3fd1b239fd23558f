"""Starts a backend's process, if possible before its job is ready, so that it imports meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from flash.hardware.processes import ChildProcess


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


_waiting: dict[ChildProcess, Launch] = {}


@contextmanager
def standing_by(launch: Launch) -> Iterator[None]:
    """Within this, `start` takes over the waiting process if it is given an equal launch."""
    _waiting[child := _spawn(launch)] = launch
    try:
        yield
    finally:
        if child in _waiting:
            _dismiss(child)


def dismiss_unless(launch: Launch) -> None:
    """Call this before writing a job: a process that waits for another launch would run it too."""
    for child in [child for child in _waiting if _waiting[child] != launch]:
        _dismiss(child)


def start(launch: Launch) -> ChildProcess:
    for child in _waiting:
        if _waiting[child] == launch:
            del _waiting[child]
            return child
    return _spawn(launch)


def _dismiss(child: ChildProcess) -> None:
    with child:
        del _waiting[child]


def _spawn(launch: Launch) -> ChildProcess:
    return ChildProcess(launch.command, launch.environment)

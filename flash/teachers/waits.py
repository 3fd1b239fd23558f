"""A wait that a server asks for. Time limits leave it out, and the user is told of it."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

MOST_WAITS = 10
MOST_WAIT_SECONDS = 3600
"""Both are for one request, in all."""
# Requests that are turned away together are announced once.
_SLACK_SECONDS = 1.0


@dataclass(frozen=True)
class Wait:
    until: float
    """On time.time()'s clock."""
    message: str


class Waits:
    """Passes waits on to whoever keeps this process's time limit."""

    def __init__(self) -> None:
        self.listener: Callable[[Wait], None] = lambda wait: print(wait.message, file=sys.stderr)
        self._until = 0.0

    def announce(self, wait: Wait) -> None:
        if wait.until > self._until:
            self._until = wait.until + _SLACK_SECONDS
            self.listener(Wait(self._until, wait.message))


waits = Waits()


def asked_wait(headers: Mapping[str, str]) -> float:
    """Retry-After holds seconds or a date. This is 0 where it is absent or senseless."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) * unit)
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return 0.0

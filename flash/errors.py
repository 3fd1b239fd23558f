"""Errors that users read. Each says what is wrong, where, and what to do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Literal

FailureKind = Literal[
    "out_of_memory",
    "hang",
    "infrastructure",
    "user_code",
    "bad_config",
    "guard",
    "disk_full",
    "unknown",
]
"""docs/troubleshooting.md describes each."""


class FlashError(Exception):
    """Shown as its message alone, with no traceback."""

    exit_code = 1


class InputError(FlashError):
    """The input was refused before training."""

    exit_code = 2


class RunError(FlashError):
    """A run started and could not give a good adapter."""

    def __init__(self, message: str = "", kind: FailureKind = "guard") -> None:
        super().__init__(message)
        self.kind = kind


@contextmanager
def explaining_os_errors(
    problem: str, advice: str = "", kind: type[FlashError] = InputError
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{problem} ({error.strerror}). {advice}".rstrip()) from None


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence naming the choice closest to a misspelt word."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return f"Did you mean '{by_lower[close[0]]}'?" if close else otherwise


def first_line(error: BaseException) -> str:
    """The gist of another library's error, whose text may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class KeyRefused(InputError):
    """Names the config key at fault, so that the caller can say where it was set."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Stopped(BaseException):
    """Ends the training loop once it has saved."""

"""Keeps secrets out of everything that Flash writes or prints."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import IO, Any
from urllib.parse import quote

MARK = "[redacted]"
SHORTEST_SECRET = 8
LONGEST_LINE = 1 << 16
NAMED_SECRETS = "FLASH_SECRET_VARIABLES"
"""Lists further variables that hold secrets, separated by commas."""
SHIPPED_ROOT = "FLASH_SHIPPED_ROOT"
"""On a remote worker, the folder that stands for the root of the user's machine."""
_SECRET_WORD = r"(?:token|secret|password|passwd|credentials?|(?:api|access|private)[_-]?key)"
_SECRET_VARIABLE = re.compile(rf"(?:^|_)(?:{_SECRET_WORD}|key)$", re.IGNORECASE)
_TOKEN_SHAPES = {
    "hf_": r"[A-Za-z0-9]{20,}",
    "sk-": r"[\w-]{20,}",
    "ghp_": r"[A-Za-z0-9]{30,}",
    "github_pat_": r"\w{30,}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "eyJ": r"[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
}
# Each pattern comes with text that a match must hold. Looking for that is far quicker, and every
# completion passes through here.
_PATTERNS = [
    (clue, re.compile(pattern))
    for clue, pattern in (
        ("://", r"(://)[^/\s@]+(?=@)"),
        ("Bearer ", r"(\bBearer )(?=\S*\d)[\w.~+/=-]{8,}"),
        ("Basic ", r"([Aa]uthorization\W{1,5}Basic )[\w+/=]{8,}"),
        *((start, rf"(\b){start}{rest}") for start, rest in _TOKEN_SHAPES.items()),
        # In a URL's query or a command's flag. Elsewhere, token=... is as likely a user's own text.
        ("=", rf"(?i)((?:[?&]|--)[\w-]{{0,32}}(?:{_SECRET_WORD}|signature)=)[^\s&'\"]+"),
        ("://", r"(?i)([?&](?:key|sig)=)[^\s&'\"]{8,}"),
        ("--", rf"(?i)(--[\w-]{{0,32}}{_SECRET_WORD} )(?=\S*\d)[\w.~+/=][\w.~+/=-]{{7,}}"),
    )
]


def redact(text: str) -> str:
    text = with_client_paths(text)
    for secret in environment_secrets():
        text = text.replace(secret, MARK)
    for clue, pattern in _PATTERNS:
        if clue in text:
            text = pattern.sub(rf"\1{MARK}", text)
    return text


def with_client_paths(text: str) -> str:
    """What a remote worker writes is read on the user's machine, and names the files there."""
    root = os.environ.get(SHIPPED_ROOT)
    return text.replace(f"{root}/", "/") if root else text


def redact_values(value: Any) -> Any:
    """Redacts every string in nested plain data."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_values(item) for item in value]
    return value


def copy_redacted(output: IO[bytes], write: Callable[[bytes], object]) -> None:
    """Copies a process's output until it ends."""
    with output:
        for line in bounded_lines(output):
            # On a full disk, keep reading: the process would block on a pipe that nobody drains.
            with suppress(OSError):
                write(redact(line).encode())


def bounded_lines(output: IO[bytes]) -> Iterator[str]:
    """A line that is too long is cut. In pieces, it would hide a secret that spans two."""
    # A progress bar ends its lines with \r, which this too takes for an ending, and keeps.
    text, is_cut = io.TextIOWrapper(output, "utf-8", "replace", newline=""), False
    try:
        while line := text.readline(LONGEST_LINE):
            was_cut, is_cut = is_cut, len(line) == LONGEST_LINE and line[-1] not in "\r\n"
            if not was_cut:
                yield (
                    f"{redact(line)[:-2000]} [the rest of this line is left out]\n"
                    if is_cut
                    else line
                )
    finally:
        text.detach()


class RedactedStream:
    """Stands in for sys.stderr, where other libraries print their warnings."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def keep_secret(variable: str | None) -> None:
    """Redacts a variable whatever its name, here and in the processes started from now on."""
    if variable and variable in os.environ and variable not in _named_secrets():
        os.environ[NAMED_SECRETS] = ",".join([*_named_secrets(), variable])
        environment_secrets.cache_clear()


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_VARIABLE.search(variable))


@cache
def environment_secrets() -> list[str]:
    named, forms = _named_secrets(), set()
    for name, value in os.environ.items():
        if name in named or is_secret_name(name):
            # Output is redacted line by line, and a URL holds a key in its quoted form.
            forms |= {value, *map(str.strip, value.splitlines())}
            if len(value) >= SHORTEST_SECRET:
                forms.add(quote(os.fsencode(value), safe=""))
    return sorted((form for form in forms if len(form) >= SHORTEST_SECRET), key=len, reverse=True)


def _named_secrets() -> list[str]:
    return [name for name in os.environ.get(NAMED_SECRETS, "").split(",") if name]

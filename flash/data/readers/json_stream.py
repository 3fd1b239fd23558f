"""Parses JSON one value at a time, so that a large array is never in memory."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flash.data.cells import read_float
from flash.data.rows import MAX_ROW_SIZE
from flash.errors import InputError

MAX_DEPTH = 100
READ_AHEAD = 1 << 16
_NOT_SPACE = re.compile(r"\S")


class TooLarge(Exception):
    """The next value is over the row limit. The stream still stands before it."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key '{key:.60}' is there twice")
    return values


# Not strict, so that a raw tab inside a string is read as a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=read_float, strict=False)


def decode(text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Raises ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        brackets = text.count("[", start, end) + text.count("{", start, end)
        if brackets <= MAX_DEPTH or _depth(value) <= MAX_DEPTH:
            return value, end
    except RecursionError:
        pass
    raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")


def _depth(value: Any) -> int:
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def not_json(place: str, error: ValueError) -> InputError:
    cause = str(error).partition(";")[0]
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if found := error.doc[error.pos : error.pos + 20].partition("\n")[0]:
            cause += f", where it reads {found!r}"
    return InputError(f"{place}: not valid JSON: {cause}. Mend or remove the row.")


class JsonStream:
    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path = pieces, path
        self._text, self._position = "", 0
        self._line, self._column = 1, 0
        """Of the position, and of the text's start."""

    @property
    def place(self) -> str:
        return f"{self._path}:{self._line}"

    def peek(self) -> str:
        """The next character after any space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(self._position + 1)
        return found

    def expect(self, character: str) -> None:
        if not self.skip(character):
            found = repr(self.peek()) if self.peek() else "the file's end"
            raise InputError(
                f"{self.place}: not valid JSON: expected '{character}', but found {found}. "
                "Check the commas and brackets."
            )

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of an array or object, for the caller to read it."""
        self.expect(opening)
        while not self.skip(closing):
            yield
            if self.peek() != closing:
                self.expect("," if self.peek() else closing)

    def value(self) -> tuple[Any, int]:
        """The next value, and its size in characters."""
        self.peek()
        while True:
            pending = len(self._text) - self._position
            try:
                value, end = decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if is_cut and pending > MAX_ROW_SIZE:
                    raise TooLarge from None
                if is_cut and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._position, error.pos)
                error.colno += self._column * (error.lineno == 1)
                raise not_json(f"{self._path}:{line}", error) from None
            except ValueError as error:
                raise not_json(self.place, error) from None
            size = end - self._position
            if size > MAX_ROW_SIZE:
                raise TooLarge
            # A number at the very end of what was read may go on.
            if end < len(self._text) or not self._read_more():
                self._advance(end)
                return value, size

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles what is pending, so that parsing it again stays linear."""
        wanted, more = max(READ_AHEAD, len(self._text) - self._position), []
        for piece in self._pieces:
            more.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        if more:
            newline = self._text.rfind("\n", 0, self._position)
            self._column = self._position - newline - 1 + self._column * (newline < 0)
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)

"""JSON Lines, and JSON files in the shapes that programs save rows in."""

import json
from collections.abc import Iterator, Set
from itertools import chain
from pathlib import Path
from typing import Any

from flash.data.readers.decoding import whole_lines
from flash.data.readers.json_stream import JsonStream, TooLarge, decode, not_json
from flash.data.readers.tables import count_expected
from flash.data.rows import Row, too_large
from flash.data.turns import holds_turns
from flash.errors import InputError


def json_lines_rows(pieces: Iterator[str], path: Path, expected: Set[str]) -> Iterator[Row]:
    blank, first = next(((n, line) for n, line in enumerate(pieces) if line.strip()), (0, ""))
    pieces = chain(["\n"] * blank, [first], pieces)
    # An array, or objects that were pretty-printed, under the wrong suffix.
    if first.strip() == "{" or (first.lstrip().startswith("[") and not _is_conversation(first)):
        yield from json_rows(pieces, path, expected)
        return
    for number, line in enumerate(whole_lines(pieces, path), 1):
        if line := line.rstrip():
            place = f"{path}:{number}"
            try:
                value, end = decode(line, len(line) - len(line.lstrip()))
                if line[end:].strip() not in ("", ","):
                    raise json.JSONDecodeError("More follows the row's end", line, end)
            except ValueError as error:
                raise not_json(place, error) from None
            yield _row(place, value, len(line))


def json_rows(pieces: Iterator[str], path: Path, expected: Set[str]) -> Iterator[Row]:
    stream = JsonStream(pieces, path)
    try:
        if stream.peek() == "[":
            yield from _array_rows(stream, path)
        elif stream.peek():
            yield from _object_rows(stream, path, expected)
    except TooLarge:
        raise too_large(stream.place) from None
    if stream.peek():
        raise InputError(
            f"{stream.place}: more follows the end of the JSON. Join the rows into one array, "
            "or save one on each line as .jsonl."
        )


def _is_conversation(line: str) -> bool:
    try:
        return holds_turns(decode(line.lstrip(), 0)[0])
    except ValueError:
        return False


def _array_rows(stream: JsonStream, path: Path) -> Iterator[Row]:
    for number, _ in enumerate(stream.members("[", "]"), 1):
        try:
            yield _row(f"{path}, row {number}", *stream.value())
        except TooLarge:
            raise too_large(f"{path}, row {number}") from None


def _object_rows(stream: JsonStream, path: Path, expected: Set[str]) -> Iterator[Row]:
    """Objects one after another, or a single one that holds the rows."""
    place = stream.place
    try:
        first = _row(place, *stream.value())
    except TooLarge:
        yield from _wrapped_rows(stream, path, expected)
        return
    yield from [first] if stream.peek() else _unwrapped(first, path, expected)
    while stream.skip(",") or stream.peek():
        if stream.peek():
            yield _row(stream.place, *stream.value())


def _unwrapped(whole: Row, path: Path, expected: Set[str]) -> list[Row]:
    values = whole.values
    lists = [key for key, v in values.items() if isinstance(v, list) and v and type(v[0]) is dict]
    if lists and not count_expected(list(values), expected):
        if len(lists) > 1:
            raise _several_lists(path, *lists[:2])
        rows = values[lists[0]]
    elif (rows := _transposed(values)) is None:
        return [whole]
    size = whole.size // max(1, len(rows))
    return [_row(f"{path}, row {number}", row, size) for number, row in enumerate(rows, 1)]


def _transposed(values: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of an object of columns, which is how pandas saves a table unless told otherwise."""
    columns = list(values.values())
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        keys = list(columns[0]) if all(map(str.isdigit, columns[0])) else []
    elif columns and all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        keys = [] if any(map(holds_turns, columns)) else list(range(len(columns[0])))
    else:
        return None
    if not keys and columns[0]:
        return None
    return [{name: column[key] for name, column in values.items()} for key in keys]


def _wrapped_rows(stream: JsonStream, path: Path, expected: Set[str]) -> Iterator[Row]:
    """Streams the rows of {"data": [...]}, when that is too large to look at whole."""
    place, found = stream.place, None
    if stream.peek() != "{":
        raise too_large(place)
    for _ in stream.members("{", "}"):
        key = str(stream.value()[0])
        stream.expect(":")
        if count_expected([key], expected):
            raise too_large(place, "Split it, or if it is a whole table save that as .jsonl.")
        if stream.peek() != "[":
            stream.value()
            continue
        for number, _ in enumerate(stream.members("[", "]"), 1):
            value, size = stream.value()
            if found == key or (number == 1 and isinstance(value, dict)):
                if found not in (None, key):
                    raise _several_lists(path, str(found), key)
                found = key
                yield _row(f"{path}, row {number}", value, size)
    if found is None:
        raise too_large(place)


def _several_lists(path: Path, first: str, second: str) -> InputError:
    return InputError(
        f"{path}: both '{first}' and '{second}' could hold the rows. Save each as its own file."
    )


def _row(place: str, value: Any, size: int) -> Row:
    if holds_turns(value):
        value = {"messages": value}
    if not isinstance(value, dict | None):
        raise InputError(f'{place}: a row should be an object, such as {{"prompt": "..."}}.')
    return Row(place, value or {}, size)

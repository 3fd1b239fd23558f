"""Append-only JSON Lines files, which one process writes while another follows."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flash.redact import redact_values

Record = dict[str, Any]
BLOCK_BYTES = 1 << 16


def append(path: Path, records: Iterable[Record]) -> None:
    text = "".join(json.dumps(redact_values(r), ensure_ascii=False) + "\n" for r in records)
    # One unbuffered write, so that lines from several processes never interleave.
    with path.open("ab", buffering=0) as file:
        data = text.encode(errors="replace")
        while data:
            data = data[file.write(data) :]


class Follower:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def skip(self, but: int = 0) -> None:
        """Passes over the lines that the file holds so far, or over all but its last few."""
        self._offset, _ = next(islice(lines_backwards(self._path), but, None), (0, b""))

    def read(self) -> list[Record]:
        """The whole lines added since the last call. A line cut short by a kill is skipped."""
        return [record for line in self.lines() if isinstance(record := parse(line), dict)]

    def lines(self, unfinished_too: bool = False) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
                if unfinished and unfinished_too:
                    lines, unfinished = [*lines, unfinished], b""
                self._offset = file.tell() - len(unfinished)
        except FileNotFoundError:
            return []
        return lines


def lines_backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Whole lines, last first, each with the offset after it. Only what is used is read."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = end = file.seek(0, os.SEEK_END)
        head, is_whole = b"", False
        while start:
            size = min(start, max(BLOCK_BYTES, len(head)))
            start = file.seek(start - size)
            lines = (file.read(size) + head).split(b"\n")
            head = lines.pop(0) if start else b""
            for line in reversed(lines):
                if is_whole:
                    yield end, line
                end, is_whole = end - len(line) - is_whole, True


def backwards(path: Path) -> Iterator[tuple[int, Record]]:
    parsed = ((end, parse(line)) for end, line in lines_backwards(path))
    return ((end, record) for end, record in parsed if isinstance(record, dict))


def cut_back(path: Path, stays: Callable[[Record], bool]) -> Record | None:
    """Removes everything after the last record that stays, and returns that record."""
    end, last = next(((end, r) for end, r in backwards(path) if stays(r)), (0, None))
    if path.is_file():
        os.truncate(path, end)
    return last


def parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None

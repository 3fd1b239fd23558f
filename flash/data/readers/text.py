"""Plain text files: one row for each line."""

from collections.abc import Iterator, Set
from itertools import chain
from pathlib import Path

from flash.data.readers.decoding import whole_lines
from flash.data.readers.delimited import delimited_rows
from flash.data.readers.tables import count_expected
from flash.data.rows import ReadLog, Row


def text_rows(pieces: Iterator[str], path: Path, expected: Set[str], log: ReadLog) -> Iterator[Row]:
    first = next(pieces, "")
    pieces = chain([first], pieces)
    # Excel gives this suffix to its tab-separated files.
    if "\t" in first and count_expected(first.split("\t", 1000), expected):
        yield from delimited_rows(pieces, path, "\t", expected, log)
        return
    for number, line in enumerate(whole_lines(pieces, path), 1):
        if line.strip():
            yield Row(f"{path}:{number}", {"text": line.rstrip()}, len(line))

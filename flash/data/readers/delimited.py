"""CSV, TSV and plain text files. Every cell stays text."""

import csv
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from flash.data.readers.decoding import whole_lines
from flash.data.readers.tables import HEADER_WITHIN, Record, count_expected, find_header, table_rows
from flash.data.rows import MAX_ROW_SIZE, ReadLog, Row, too_large
from flash.errors import InputError

SEPARATORS = ",;\t|"
# No line holds this, so each is one cell.
_NO_SEPARATOR = "\0"
_EXCEL_HINT = re.compile(r'"?sep=([^\w"\n])"?[,;\t]*\s*', re.IGNORECASE)
_QUOTING = 'Put the whole cell in double quotes, and write each quote inside it as "".'
_READ_APART = (
    "A quote would have joined several lines into one cell in {rows} (first: {first}). Each line "
    "has all its cells, so each was read as a row, with its quotes. If a cell does span lines, "
    "save the file as CSV."
)
_READ_AS_ONE = (
    "Quotes join lines that each look like a whole row into one cell in {rows} (first: {first}). "
    f"If they should be rows, the quotes are part of their text. {_QUOTING}"
)


class _Dialect(NamedTuple):
    separator: str
    is_spaced: bool
    """Whether a space follows the separator as a rule."""
    width: int


def delimited_rows(
    pieces: Iterator[str], path: Path, usual: str, expected: Set[str], log: ReadLog
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE + 2))
    lines = whole_lines(pieces, path)
    sample = _sample(lines)
    separators = usual + SEPARATORS
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        sample[0], separators = "\n", hint[1]
    records = _records(chain(sample, lines), path, _dialect(sample, separators, expected), log)
    yield from table_rows(records, expected, log)


def text_rows(pieces: Iterator[str], path: Path, expected: Set[str], log: ReadLog) -> Iterator[Row]:
    """One row for each line."""
    first = next(pieces, "")
    pieces = chain([first], pieces)
    # Excel gives this suffix to its tab-separated files.
    if "\t" in first and count_expected(first.split("\t", 1000), expected):
        yield from delimited_rows(pieces, path, "\t", expected, log)
        return
    for number, line in enumerate(whole_lines(pieces, path), 1):
        if line.strip():
            yield Row(f"{path}:{number}", {"text": line.rstrip()}, len(line))


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, 1000):
        sample.append(line)
        if (size := size + len(line)) > 1 << 16:
            break
    return sample


def _dialect(sample: list[str], separators: str, expected: Set[str]) -> _Dialect:
    """By the separator that gives the best header."""

    def table(separator: str, is_spaced: bool) -> list[Record]:
        top: list[Record] = []
        with suppress(csv.Error):
            reader = csv.reader(sample, delimiter=separator, skipinitialspace=is_spaced)
            records = (Record("", cells) for cells in reader)
            top += islice((record for record in records if record.filled), HEADER_WITHIN)
        return top[find_header(top, expected) :] if top else [Record("", [])]

    def merit(separator: str) -> tuple[int, int, int]:
        header, *rows = table(separator, True)
        agreeing = sum(len(row.cells) == len(header.cells) > 1 for row in rows)
        return count_expected(header.cells, expected), agreeing, len(header.cells)

    best = max(separators, key=merit)
    rows = table(best, False)
    if len(rows[0].cells) <= 1:
        return _Dialect(_NO_SEPARATOR, False, 1)
    spaced = [row.cells[1].startswith(" ") for row in rows if row.cells[1:]]
    return _Dialect(best, spaced[0] and 2 * sum(spaced[1:]) >= len(spaced) - 1, len(rows[0].cells))


def _records(lines: Iterator[str], path: Path, dialect: _Dialect, log: ReadLog) -> Iterator[Record]:
    separator, is_spaced, _ = dialect
    taken: list[str] = []
    number = 1

    def feed() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else len(line)
            if size > MAX_ROW_SIZE + 1:
                raise too_large(f"{path}:{number}", "Look for a quote that is never closed.")
            taken.append(line)
            yield line

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write tab-separated text with no quoting at all.
            if separator not in ("\t", _NO_SEPARATOR) or len(taken) > 1:
                is_open = "end of data" in str(error) or len(taken) > 1
                cause = "is not closed where its cell ends" if is_open else "closes inside a cell"
                raise InputError(f"{path}:{number}: a quote {cause}. {_QUOTING}") from None
            cells = taken[0].removesuffix("\n").split(separator)
        place = f"{path}:{number}"
        are_rows = len(taken) > 1 and _look_like_rows(taken, dialect)
        if are_rows:
            log.note(_READ_APART if separator == "\t" else _READ_AS_ONE, place)
        if are_rows and separator == "\t":
            log.has_split_lines = True
            for own, line in enumerate(taken, number):
                yield Record(f"{path}:{own}", line.removesuffix("\n").split(separator))
        else:
            yield Record(place, cells)
        number += len(taken)
        taken.clear()


def _look_like_rows(lines: list[str], dialect: _Dialect) -> bool:
    """Whether two stray quotes may have joined them, as in '"Open' and, further down, '12"'."""
    separator, is_spaced, width = dialect
    # A writer that quotes doubles the quotes in a cell, and prose has a space after its commas.
    signs = ['""'] if separator == "\t" or is_spaced else ['""', f"{separator} "]
    if width < 2 or any(sign in line for sign in signs for line in lines):
        return False
    rows = [line.split(separator) for line in lines if line.strip()]
    # Code that is indented with tabs has no first cell.
    return all(len(cells) == width and cells[0].strip() for cells in rows)

"""CSV, TSV and plain text files. Every cell stays text."""

import csv
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from flash.data.readers.decoding import whole_lines
from flash.data.readers.tables import HEADER_WITHIN, Record, count_expected, find_header, table_rows
from flash.data.rows import MAX_ROW_SIZE, ReadLog, Row, too_large
from flash.errors import InputError

SEPARATORS = ",;\t|"
# No line holds this, so each is one cell.
_NO_SEPARATOR = "\0"
_EXCEL_HINT = re.compile(r'"?sep=([^\w"\n])"?[,;\t]*\s*', re.IGNORECASE)
_QUOTING = 'Put the whole cell in double quotes, and write each quote inside it as "".'


def delimited_rows(
    pieces: Iterator[str], path: Path, usual: str, expected: Set[str], log: ReadLog
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE + 2))
    lines = whole_lines(pieces, path)
    sample = _sample(lines)
    separators = usual + SEPARATORS
    if sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        sample[0], separators = "\n", hint[1]
    separator, is_spaced = _dialect(sample, separators, expected)
    records = _records(chain(sample, lines), path, separator, is_spaced)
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


def _dialect(sample: list[str], separators: str, expected: Set[str]) -> tuple[str, bool]:
    """The separator that gives the best header, and whether a space follows it as a rule."""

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
        return _NO_SEPARATOR, False
    spaced = [row.cells[1].startswith(" ") for row in rows if row.cells[1:]]
    return best, spaced[0] and 2 * sum(spaced[1:]) >= len(spaced) - 1


def _records(lines: Iterator[str], path: Path, separator: str, is_spaced: bool) -> Iterator[Record]:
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
        yield Record(f"{path}:{number}", cells)
        number += len(taken)
        taken.clear()

"""What CSV files and spreadsheets share: finding the header, and naming the cells under it."""

import re
from collections.abc import Iterator, Sequence, Set
from itertools import chain, islice
from typing import NamedTuple

from flash.config.schema import DataConfig
from flash.data.columns import plain_name
from flash.data.formats import KNOWN_COLUMNS
from flash.data.rows import MAX_ROW_SIZE, ReadLog, Row, Tally, too_large
from flash.errors import InputError, count

HEADER_WITHIN = 20
"""Filled rows from the top."""
_LONGEST_NAME = 200
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


class Record(NamedTuple):
    place: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def expected_names(config: DataConfig) -> set[str]:
    """The plain names of the columns that Flash may read."""
    paths = [*config.columns.values(), *filter(None, [config.prompt_column])]
    named = [*paths, *(path.partition(".")[0] for path in paths)]
    return {*KNOWN_COLUMNS, *map(plain_name, named)}


def count_expected(cells: Sequence[str], expected: Set[str]) -> int:
    return len(set(_plain(cells)) & expected)


def find_header(top: Sequence[Record], expected: Set[str]) -> int:
    """The row with the most expected names, or else the first that is more than a title."""

    def likeness(number: int) -> tuple[int, bool]:
        return count_expected(top[number].cells, expected), top[number].filled > 1

    best = max(range(len(top)), key=likeness)
    # Under 'text,label', a row that reads 'question,answer' is still a row.
    is_table_already = best and top[0].filled >= top[best].filled and likeness(0)[0]
    return 0 if is_table_already else best


def table_rows(records: Iterator[Record], expected: Set[str], log: ReadLog) -> Iterator[Row]:
    records = _filled(records, log)
    top = list(islice(records, HEADER_WITHIN))
    if not top:
        return
    start = find_header(top, expected)
    header = top[start]
    names = _names(header)
    if start:
        log.warnings.append(
            f"{header.place}: is taken as the header, so the {count(start, 'row')} above it, from "
            f"{' '.join(top[0].cells).strip()[:40]!r}, will not be read as data."
        )
    heading = _plain(header.cells[: len(names)])
    repeated, short = Tally(), Tally()
    place, cells = header
    for place, cells in chain(top[start + 1 :], records):
        size = sum(map(len, cells))
        if size > MAX_ROW_SIZE:
            raise too_large(place)
        if _plain(cells[:1]) == heading[:1] and _plain(cells[: len(names)]) == heading:
            repeated.add(place)
            continue
        if len(cells) != len(names):
            _check_width(place, cells, names, expected)
            if len(cells) < len(names):
                short.add(place)
                cells = cells + [""] * (len(names) - len(cells))
        yield Row(place, dict(zip(names, cells, strict=False)), size)
    # It may as well be a real row, so it is not dropped.
    if _TOTAL.fullmatch(next(filter(str.strip, cells))):
        log.warnings.append(
            f"{place}: looks like a row of totals, and is read as data. Remove it if it is one."
        )
    for tally, fate in (
        (repeated, "Skipped {} that only repeated the header"),
        (short, "Read {} with too few cells as if the last were empty"),
    ):
        if tally.rows:
            log.warnings.append(f"{fate.format(count(tally.rows, 'row'))} (first: {tally.first}).")


def _plain(cells: Sequence[str]) -> list[str]:
    return [plain_name(cell.strip()[:_LONGEST_NAME]) for cell in cells]


def _filled(records: Iterator[Record], log: ReadLog) -> Iterator[Record]:
    for record in records:
        if any(map(str.strip, record.cells)):
            yield record
        else:
            log.empty_rows += len(record.cells) > 1


def _names(header: Record) -> list[str]:
    cells = [cell.strip() for cell in header.cells]
    while not cells[-1]:
        cells.pop()
    names = [cell or f"column_{number}" for number, cell in enumerate(cells, 1)]
    seen: dict[str, int] = {}
    for number, name in enumerate(_plain(names), 1):
        if seen.setdefault(name, number) != number:
            raise InputError(
                f"{header.place}: columns {seen[name]} and {number} are both headed "
                f"'{names[number - 1]:.60}'. Rename one, or add a header row if there is none."
            )
    return names


def _check_width(place: str, cells: list[str], names: list[str], expected: Set[str]) -> None:
    if extra := next((cell for cell in cells[len(names) :] if cell.strip()), None):
        raise InputError(
            f"{place}: has a cell, {extra[:40]!r}, beyond the header's {len(names)}. "
            "Put text that holds the separator in double quotes, or give that column a name."
        )
    for name in names[len(cells) :]:
        if plain_name(name) in expected and plain_name(name) != "input":
            raise InputError(
                f"{place}: has {count(len(cells), 'cell')} of the header's {len(names)}, and so "
                f"no '{name}'. Put text that spans lines in double quotes, or remove the row."
            )

"""Excel workbooks. Cells become text, as they would in a CSV file."""

import datetime
import re
import warnings
from collections.abc import Callable, Iterator, Set
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

from flash.data.columns import plain_name
from flash.data.readers.tables import HEADER_WITHIN, Record, count_expected, table_rows
from flash.data.rows import ReadLog, Row
from flash.errors import InputError, first_line, suggest

_ERRORS = {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"}
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")
_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")


def xlsx_rows(
    file: IO[bytes], path: Path, name: str | None, expected: Set[str], log: ReadLog
) -> Iterator[Row]:
    try:
        book = _open(file, values=True)
        sheet = _choose_sheet(book, path, name, expected)
        label = f"{path}, sheet '{sheet.title}'" if len(book.worksheets) > 1 else str(path)
        # The formulas take a second reading, which only an empty cell calls for.
        formulas = cache(lambda: enumerate(_cells(_open(file, values=False)[sheet.title]), 1))
        for row in table_rows(_records(sheet, label, formulas), expected, log):
            for column, text in row.values.items():
                if text in _ERRORS and plain_name(column) in expected:
                    raise InputError(f"{row.place}: '{column}' shows {text}. Mend its formula.")
            yield row
    except InputError:
        raise
    except Exception as error:  # Zip, XML and openpyxl's own errors share no base class.
        raise InputError(
            f"{path}: is not a sound xlsx workbook: {first_line(error)}\n"
            "  Open it in a spreadsheet program, and save it as .xlsx or .csv."
        ) from None


def _open(file: IO[bytes], values: bool) -> Any:
    import openpyxl

    # It warns of every style and extension that it leaves unread.
    warnings.filterwarnings("ignore", module="openpyxl")
    return openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)


def _cells(sheet: Any) -> Iterator[Any]:
    # Some programs record a wrong size, which would hide rows.
    sheet.reset_dimensions()
    return iter(sheet.iter_rows())


def _choose_sheet(book: Any, path: Path, name: str | None, expected: Set[str]) -> Any:
    titles = [sheet.title for sheet in book.worksheets]
    if name is not None:
        if name not in titles:
            advice = suggest(name, titles, f"Its sheets are: {', '.join(titles)}.")
            raise InputError(f"{path}: has no sheet '{name}'. {advice}")
        return book[name]

    def merit(sheet: Any) -> tuple[bool, bool, bool]:
        rows = ([_text(cell) for cell in cells] for cells in _cells(sheet))
        top = list(islice(filter(any, rows), HEADER_WITHIN))
        has_header = any(count_expected(cells, expected) for cells in top)
        return has_header, bool(top), sheet.sheet_state == "visible"

    merits = {sheet.title: merit(sheet) for sheet in book.worksheets}
    best = [title for title in titles if merits[title] == max(merits.values())]
    if len(best) > 1 and any(merits[best[0]][:2]):
        raise InputError(
            f"{path}: the rows could be on sheet {' or '.join(map(repr, best))}. "
            "Choose one with data.sheet."
        )
    return book[best[0]]


def _records(
    sheet: Any, label: str, formulas: Callable[[], Iterator[tuple[int, Any]]]
) -> Iterator[Record]:
    width = 0
    for number, cells in enumerate(_cells(sheet), 1):
        place = f"{label}, row {number}"
        # Cells that the file leaves out have no coordinate. A formula that gave "" has type 'str'.
        unset = [c for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row")]
        if unset:
            written = next(row for at, row in formulas() if at == number)
            if stale := [cell for cell in unset if written[cell.column - 1].data_type == "f"]:
                raise InputError(
                    f"{place}: the formula in {stale[0].coordinate} has no saved result. "
                    "Open the workbook in a spreadsheet program, and save it again."
                )
        texts = [_text(cell) for cell in cells]
        width = max(width, len(texts))
        yield Record(place, texts + [""] * (width - len(texts)))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
        return text.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _number(value: float, number_format: str) -> str:
    """With the zeros and the percent sign that the sheet shows, but never rounded."""
    fixed = _FIXED_DIGITS.fullmatch(number_format)
    whole, decimals, percent = fixed.groups("") if fixed else ("", "", "")
    value *= 100 if percent else 1
    # A sheet keeps 15 digits; beyond them 0.1 + 0.2 shows its binary error.
    exact = str(value) if isinstance(value, int) else f"{value:.15g}"
    width = len(whole) + len(decimals) + bool(decimals) + (value < 0)
    shown = f"{value:0{width}.{len(decimals)}f}"
    return (shown if fixed and float(shown) == float(exact) else exact) + percent

"""Reads a data file or a Hub dataset as a stream of rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flash.config.data import DataConfig
from flash.config.paths import data_files
from flash.data.rows import ReadLog, Row
from flash.errors import InputError, first_line


def read_source(
    source: str, config: DataConfig, split: str, log: ReadLog
) -> Iterator[Iterator[Row]]:
    """The rows of each file."""
    for file in map(str, data_files(source)) if Path(source).is_absolute() else [source]:
        yield read_rows(file, config.subset, split)


def read_rows(source: str, subset: str | None = None, split: str = "train") -> Iterator[Row]:
    """`source` is an absolute path, or else the name of a Hub dataset."""
    path = Path(source)
    if not path.is_absolute():
        yield from _hub_rows(source, subset, split)
        return
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json_file}
    if path.suffix.lower() not in readers:
        raise InputError(f"{path}: Flash reads .jsonl and .json files. Save the data as one.")
    try:
        yield from readers[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def _json_lines(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _row(f"{path}:{number}", _parse(line.rstrip(), path, number))


def _json_file(path: Path) -> Iterator[Row]:
    text = path.read_text(encoding="utf-8-sig")
    if not text.lstrip().startswith("["):
        yield from _json_lines(path)
        return
    for number, value in enumerate(_parse(text, path, 1), 1):
        yield _row(f"{path}, row {number}", value)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{first_line + error.lineno - 1}: not valid JSON: {error.msg} at column "
            f"{error.colno}. Mend or remove the line."
        ) from None


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{place}: a row should be an object, such as {{"prompt": "..."}}.')
    return Row(place, value)


def _hub_rows(name: str, subset: str | None, split: str) -> Iterator[Row]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # datasets has no common base class for its errors.
        raise InputError(
            f"'{name}' is not a file here, and did not load as a Hub dataset: {first_line(error)}\n"
            "  Check the name, data.subset and the split, and 'hf auth login' if it is private."
        ) from None
    for number, values in enumerate(dataset, 1):
        yield Row(f"{name} ({split}), row {number}", values)

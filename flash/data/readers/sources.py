"""From a file, a pattern or a Hub name to streams of rows."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

from flash.config.paths import data_files
from flash.config.schema import DataConfig
from flash.data.cells import is_empty
from flash.data.columns import plain_name
from flash.data.image_sources import IMAGE_COLUMNS
from flash.data.readers.decoding import decoded_pieces
from flash.data.readers.delimited import delimited_rows, text_rows
from flash.data.readers.json_rows import json_lines_rows, json_rows
from flash.data.readers.tables import expected_names
from flash.data.readers.typed import hub_rows, parquet_rows
from flash.data.readers.xlsx import xlsx_rows
from flash.data.rows import ReadLog, Row
from flash.errors import InputError, first_line

_GZIP, _PARQUET, _ZIP, _OLD_EXCEL = b"\x1f\x8b", b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_source(
    source: str, config: DataConfig, split: str, log: ReadLog
) -> Iterator[Iterator[Row]]:
    """The rows of each file. `source` is an absolute path or pattern, or else a Hub name."""
    if not Path(source).is_absolute():
        names = () if config.ignore_image_column else IMAGE_COLUMNS
        images = {plain_name(config.columns.get(name, name).partition(".")[0]) for name in names}
        yield _filled(hub_rows(source, config.subset, split, images), log)
        return
    files = data_files(source)
    if not files:
        raise InputError(f"{source}: matches no file. Check the path.")
    for path in files:
        yield _filled(_file_rows(path, config, log), log)


def source_folders(source: str) -> list[Path | None]:
    """For each of `read_source`'s streams, the folder that paths in its rows start from."""
    return [path.parent for path in data_files(source)] if Path(source).is_absolute() else [None]


def _filled(rows: Iterator[Row], log: ReadLog) -> Iterator[Row]:
    for row in rows:
        if all(map(is_empty, row.values.values())):
            log.empty_rows += 1
        else:
            yield row


def _file_rows(path: Path, config: DataConfig, log: ReadLog) -> Iterator[Row]:
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if _start(file).startswith(_GZIP):
                file = cast(IO[bytes], stack.enter_context(gzip.open(file)))
                if _start(file) in (_PARQUET, _ZIP):
                    # These are read from their end, and gzip can only be read from its start.
                    packed, file = file, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(packed, file)
                    file.seek(0)
            yield from _rows(file, path, config, log)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}: is a damaged gzip file ({first_line(error)}). Download or compress it again."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def _start(file: IO[bytes]) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def _rows(file: IO[bytes], path: Path, config: DataConfig, log: ReadLog) -> Iterator[Row]:
    suffix, start = Path(path.name.lower().removesuffix(".gz")).suffix, _start(file)
    expected = expected_names(config)
    if start == _OLD_EXCEL:
        raise InputError(
            f"{path}: is an old or password-protected Excel file. Save it as a plain .xlsx."
        )
    if suffix == ".parquet":
        return parquet_rows(file, path)
    if suffix in (".xlsx", ".xlsm"):
        return xlsx_rows(file, path, config.sheet, expected, log)
    if start == _ZIP:
        raise InputError(f"{path}: is a workbook or a zip archive. Name it .xlsx, or unpack it.")
    pieces = decoded_pieces(file, path, log)
    if suffix in (".jsonl", ".ndjson"):
        return json_lines_rows(pieces, path, expected)
    if suffix == ".json":
        return json_rows(pieces, path, expected)
    if suffix in (".csv", ".tsv"):
        return delimited_rows(pieces, path, "\t" if suffix == ".tsv" else ",", expected, log)
    if suffix == ".txt":
        return text_rows(pieces, path, expected, log)
    raise InputError(
        f"{path}: Flash reads .jsonl, .json, .csv, .tsv, .parquet, .xlsx and .txt files, also "
        "with .gz. Rename the file, or save the data as one of these."
    )

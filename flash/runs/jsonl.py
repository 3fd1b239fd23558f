"""Append-only JSON Lines files, which one process writes while another follows."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flash.runs.redact import redact_values

Record = dict[str, Any]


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

    def read(self) -> list[Record]:
        """The whole lines added since the last call. A line cut short by a kill is skipped."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
                self._offset = file.tell() - len(unfinished)
        except FileNotFoundError:
            return []
        return [record for line in lines if isinstance(record := _parse(line), dict)]


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None

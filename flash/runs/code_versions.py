"""A resume may change the reward or the tools. Scores from before and after are not comparable."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.runs.setup import read_object
from flash.snapshot.store import Snapshot

VERSION_KEY = "code_version"
"""On each line of metrics, from the second version on."""
_NAMED_FILES = 5


def code_version(run: RunDirectory) -> int:
    return version_of(read_object(run, "inputs.json"))


def version_of(line: Record) -> int:
    return int(line.get(VERSION_KEY) or 1)


def code_changes(metrics: Sequence[Record]) -> list[int]:
    """The steps after which the run went on with other code."""
    pairs = pairwise(metrics)
    return sorted({old["step"] for old, new in pairs if version_of(old) != version_of(new)})


def comparable(evaluations: Sequence[Record], step: int) -> list[Record]:
    """Those up to a step that the same code scored as the last of them."""
    lines = [line for line in evaluations if line["step"] <= step]
    return [line for line in lines if version_of(line) == version_of(lines[-1])]


def edit_warning(snapshot: Snapshot, changed: Sequence[Path], how_to_take: str) -> str:
    names = [
        os.path.relpath(path, snapshot.root) + " (gone)" * (not path.exists()) for path in changed
    ]
    rest = len(names) - _NAMED_FILES
    listed = ", ".join(names[:_NAMED_FILES]) + f" and {rest:,} more" * (rest > 0)
    return (
        f"Your code has changed since the run copied it: {listed}. Flash goes on with the run's "
        f"copy. To use yours, {how_to_take}."
    )

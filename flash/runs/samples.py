"""Reads one step's completions from a file that may hold millions."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import IO

from flash.runs import jsonl
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record

SPLITS = ("train", "eval")
"""In the order in which a step writes them."""


def read_samples(
    run: RunDirectory, step: int | None, split: str | None, only_errors: bool
) -> list[Record]:
    """Without a step, the last that has any such completion."""
    found = []
    for _, sample in jsonl.backwards(run.samples_file):
        if step is not None and sample["step"] < step:
            break
        is_wanted = split in (None, sample["split"]) and (sample["error"] or not only_errors)
        if is_wanted and step in (None, sample["step"]):
            step = sample["step"]
            found.append(sample)
    return found[::-1]


def last_samples(run: RunDirectory, number: int) -> list[Record]:
    return [sample for _, sample in islice(jsonl.backwards(run.samples_file), number)]


def samples_at(run: RunDirectory, step: int, split: str) -> Iterator[Record]:
    wanted = (step, SPLITS.index(split))
    return takewhile(lambda sample: _place(sample) == wanted, samples_from(run, step, split))


def samples_from(run: RunDirectory, step: int, split: str) -> Iterator[Record]:
    """The first is found by bisection, and the rest are read only as far as they are used."""
    if not run.samples_file.is_file():
        return
    wanted = (step, SPLITS.index(split))
    with run.samples_file.open("rb") as file:

        def is_reached(offset: int) -> bool:
            return next((_place(s) >= wanted for s in _from(file, offset)), True)

        start = bisect_left(range(file.seek(0, os.SEEK_END)), True, key=is_reached)
        yield from _from(file, start)


def _place(sample: Record) -> tuple[int, int]:
    return sample["step"], sample["split"] == "eval"


def _from(file: IO[bytes], offset: int) -> Iterator[Record]:
    """The whole lines that start at the offset or after it."""
    if file.seek(max(0, offset - 1)) < offset:
        file.readline()
    return (record for line in file if isinstance(record := jsonl.parse(line), dict))

"""Chooses the completions that go into the page. A run may have gigabytes of them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.runs.samples import samples_at

# One batch takes no more than this share, so that the page spans the run.
FEWEST_BATCHES = 8
_OF_THE_GROUP = ("row", "prompt", "images", "attempt", "group", "draw", "replaced")
_NOT_SHOWN = ("row_checksum", "max_steps")


@dataclass(frozen=True)
class Budget:
    size: int
    """In bytes, roughly."""
    step: int | None = None
    """One that is taken first, and may use the whole budget."""


def choose_groups(
    run: RunDirectory, steps: list[Record], held_out: list[Record], budget: Budget
) -> Record:
    """Batches from the ends of the run first, and then from ever closer between."""
    known = {
        "train": [line["step"] for line in steps],
        "eval": sorted({line["step"] for line in held_out}),
    }
    order = [
        (depth, split, numbers[index])
        for split, numbers in known.items()
        for depth, index in _coarse_to_fine(len(numbers))
    ]
    order.sort(key=lambda place: (place[2] != budget.step, place[0]))
    batches, room = [], budget.size if run.samples_file.is_file() else 0
    for _, split, step in order:
        if room <= 0:
            break
        limit = room if step == budget.step else min(room, budget.size // FEWEST_BATCHES)
        batch, size = _batch(run, step, split, limit)
        batches += [batch] * bool(size)
        room -= size
    batches.sort(key=lambda batch: (batch["step"], batch["split"] == "eval"))
    return {"batches": batches, "of": len(order) if run.samples_file.is_file() else 0}


def _coarse_to_fine(length: int) -> Iterator[tuple[int, int]]:
    """Every index once, with its depth: the ends, the middle, the quarters and so on."""
    yield from ((0, index) for index in sorted({0, length - 1}) if length)
    spans = [(1, 0, length - 1)]
    for depth, low, high in spans:
        if high - low > 1:
            yield depth, (middle := (low + high) // 2)
            spans += [(depth + 1, low, middle), (depth + 1, middle, high)]


def _batch(run: RunDirectory, step: int, split: str, limit: int) -> tuple[Record, int]:
    groups: list[Record] = []
    batch, size = {"step": step, "split": split, "groups": groups, "is_cut": False}, 0
    samples, shared = samples_at(run, step, split), {*_OF_THE_GROUP, *_NOT_SHOWN, *batch}
    for _, alike in groupby(samples, lambda sample: (sample.get("attempt"), sample["group"])):
        if size >= limit:
            return batch | {"is_cut": True}, size
        members = list(alike)
        group = {key: members[0].get(key) for key in _OF_THE_GROUP}
        group["completions"] = [
            {key: value for key, value in one.items() if key not in shared} for one in members
        ]
        groups.append(group)
        size += len(json.dumps(group))
    return batch, size

"""Reads one step's completions from a file that may hold millions."""

from flash.runs import jsonl
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record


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

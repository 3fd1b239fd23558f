"""The results of `flash eval`, which the report and the model card show."""

from flash.runs import jsonl
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Follower, Record

EVALUATIONS_FILE = "evaluations.jsonl"
_SETUP = ("adapter_crc32", "against", "measure", "data", "environment", "samples", "temperature")


def keep_evaluation(run: RunDirectory, result: Record, adapter_checksum: int) -> None:
    summary = {key: value for key, value in result.items() if key != "examples"}
    # A line that a full disk cut short would take this one with it.
    jsonl.cut_back(run.path / EVALUATIONS_FILE, lambda _: True)
    jsonl.append(run.path / EVALUATIONS_FILE, [summary | {"adapter_crc32": adapter_checksum}])


def read_evaluations(run: RunDirectory, adapter_checksum: int | None = None) -> list[Record]:
    """The latest of each setup, for one adapter or for all."""
    latest = {
        repr([line["rows"], line.get("quantization", "none"), *(line[key] for key in _SETUP)]): line
        for line in Follower(run.path / EVALUATIONS_FILE).read()
        if adapter_checksum in (None, line["adapter_crc32"])
    }
    return list(latest.values())

"""Reads how a run was set up. What is missing or damaged reads as empty."""

import json
from contextlib import suppress

from flash.errors import InputError
from flash.redact import MARK
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record


def read_plan(run: RunDirectory) -> Record:
    return read_object(run, "plan.json")


def read_object(run: RunDirectory, name: str) -> Record:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run.path / name).read_bytes()))
    return {}


def lacks_a_secret(run: RunDirectory, key: str, value: object) -> bool:
    """Whether a value of the run's config is redacted. Users write '[redacted]' too."""
    return MARK in str(value) and key in read_object(run, "inputs.json").get("withheld", [key])


def read_config(run: RunDirectory) -> Record:
    """By dotted key."""
    from flash.config.documents import read_document

    flat: Record = {}
    with suppress(InputError):
        for key, value in read_document(run.config_file).values.items():
            is_section = isinstance(value, dict)
            flat |= {f"{key}.{k}": v for k, v in value.items()} if is_section else {key: value}
    return flat

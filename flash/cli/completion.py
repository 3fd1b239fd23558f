"""What a shell offers after Tab. Each function gets the word so far."""

import os
from contextlib import suppress
from pathlib import Path

from flash.config import RUNS_FOLDER

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def algorithms() -> list[str]:
    return ["sft", "grpo", "opd"]


def runs(incomplete: str) -> list[str]:
    """Names in ./runs, folders that may lead to a run, and after RUN/ its checkpoints."""
    folder, slash, _ = incomplete.rpartition("/")
    if not slash:
        names = [path.parent.name for path in RUNS_FOLDER.glob("*/run.json")]
        return sorted(names) + (_entries(incomplete, ()) if incomplete else [])
    for run in (Path(folder), RUNS_FOLDER / folder):
        if os.path.isfile(run / "run.json"):  # noqa: PTH113
            steps = (path.name for path in run.glob("checkpoints/step-*") if not path.suffix)
            return sorted(f"{folder}/{step}" for step in steps)
    return _entries(incomplete, ())


def files_and_keys(incomplete: str) -> list[str]:
    return _entries(incomplete, _CONFIG_SUFFIXES) + _keys(incomplete)


def runs_and_keys(incomplete: str) -> list[str]:
    return runs(incomplete) + _keys(incomplete)


def _keys(incomplete: str) -> list[str]:
    if not incomplete:
        return []
    from flash.config.schema import KEYS

    return [f"{key}=" for key in KEYS]


def _entries(incomplete: str, suffixes: tuple[str, ...]) -> list[str]:
    folder, slash, _ = incomplete.rpartition("/")
    with suppress(OSError):
        return sorted(
            folder + slash + path.name
            for path in Path(folder + slash).iterdir()
            if not path.name.startswith(".") and (path.suffix in suffixes or path.is_dir())
        )
    return []

"""From a command's words to a config."""

import os
from pathlib import Path
from typing import Any, cast, get_args

from flash.config.load import LoadedConfig, load_config
from flash.config.origins import COMMAND_LINE
from flash.config.schema import Algorithm
from flash.errors import InputError
from flash.runs.directory import RunDirectory


def load(
    algorithm: str, words: list[str] | None, gpu: str | None = None, gpus: int | None = None
) -> LoadedConfig:
    if algorithm not in get_args(Algorithm):
        raise InputError(
            f"'{algorithm}' is not an algorithm. Name one before the config: "
            f"{', '.join(get_args(Algorithm))}."
        )
    words = list(words or [])
    names_file = bool(words) and ("=" not in words[0] or os.path.isfile(words[0]))  # noqa: PTH113
    path = Path(words.pop(0)) if names_file else None
    loaded = load_config(cast(Algorithm, algorithm), path, words)
    worker: dict[str, Any] = {} if gpu is None else {"worker.gpu": gpu, "worker.backend": "verl"}
    if gpus is not None:
        worker["worker.gpus"] = gpus
    return loaded.with_values(worker, COMMAND_LINE) if worker else loaded


def refuse_used_output(loaded: LoadedConfig) -> None:
    try:
        if loaded.config.output:
            RunDirectory(Path(loaded.config.output)).check_unused()
    except (InputError, OSError) as error:
        raise loaded.origins.refuse("output", str(error)) from None

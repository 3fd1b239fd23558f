"""From a command's words to a config."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flash.config.algorithms import ALGORITHMS
from flash.config.load import LoadedConfig, load_config
from flash.config.origins import COMMAND_LINE
from flash.config.rules import keep_secrets
from flash.errors import InputError


def load(
    algorithm: str, words: list[str] | None, gpu: str | None = None, gpus: int | None = None
) -> LoadedConfig:
    if algorithm not in ALGORITHMS:
        raise InputError(
            f"'{algorithm}' is not an algorithm. Name one before the config: "
            f"{', '.join(ALGORITHMS)}."
        )
    name, assignments = leading_path(words, os.path.isfile)
    path = None if name is None else Path(name)
    loaded = load_config(algorithm, path, assignments)
    keep_secrets(loaded.config)
    worker: dict[str, Any] = {} if gpu is None else {"worker.gpu": gpu, "worker.backend": "verl"}
    if gpus is not None:
        worker["worker.gpus"] = gpus
    return loaded.with_values(worker, COMMAND_LINE) if worker else loaded


def leading_path(
    words: list[str] | None, exists: Callable[[str], bool]
) -> tuple[str | None, list[str]]:
    """The path before the key=value pairs, if there is one, and the pairs."""
    if words and ("=" not in words[0] or exists(words[0])):
        return words[0], words[1:]
    return None, words or []

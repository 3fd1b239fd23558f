"""A config file and key=value pairs to a checked RunConfig."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flash.config.documents import parse_value, read_document
from flash.config.fields import Text
from flash.config.messages import explain
from flash.config.origins import COMMAND_LINE, Origins
from flash.config.paths import resolve_paths
from flash.config.reward import spelt_out, stays_text, task_data
from flash.config.rules import check_combinations
from flash.config.schema import ALGORITHM_DEFAULTS, KEYS, SECTIONS, Algorithm, RunConfig
from flash.errors import InputError

DEFAULT_FILES = ("flash.yaml", "config.yaml")


@dataclass(frozen=True)
class LoadedConfig:
    algorithm: Algorithm
    config: RunConfig
    origins: Origins
    given: dict[str, Any]
    """The values as the user wrote them, before defaults."""

    def with_values(self, values: Mapping[str, Any], source: str) -> "LoadedConfig":
        """The same config with more dotted keys on top, checked afresh."""
        given = copy.deepcopy(self.given)
        origins = replace(self.origins, on_top=dict(self.origins.on_top))
        for key, value in values.items():
            _assign(given, key, value, origins, source)
        return _validate(self.algorithm, given, origins)


def load_config(
    algorithm: Algorithm, path: Path | None = None, assignments: Sequence[str] = ()
) -> LoadedConfig:
    path = path or next((Path(name) for name in DEFAULT_FILES if Path(name).is_file()), None)
    if path is None and not assignments:
        raise InputError(
            f"There is no {' or '.join(DEFAULT_FILES)} in this folder. "
            "Name a config file, or make one with 'flash init'."
        )
    given: dict[str, Any] = {}
    origins = Origins(path)
    if path is not None:
        document = read_document(path)
        given, origins.lines = document.values, document.lines
    for assignment in assignments:
        _assign(given, *_parse_assignment(assignment), origins, COMMAND_LINE)
    if "train.epochs" in origins.on_top and "train.steps" not in origins.on_top:
        # The command line wins over the file, where train.steps would otherwise outrank it.
        _assign(given, "train.steps", None, origins, COMMAND_LINE)
    return _validate(algorithm, given, origins)


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key:
        raise InputError(f"'{assignment}' should be key=value, such as train.steps=50.")
    annotation = KEYS[key].annotation if key in KEYS else None
    # Text stays text: a path or a system prompt may hold anything that YAML would reinterpret.
    if (annotation in (str, Text | None) and text != "null") or stays_text(key, text):
        return key, text
    if annotation == list[Text] and not text.startswith("["):
        return key, [text]
    try:
        return key, parse_value(text)
    except InputError as error:
        raise InputError(f"{COMMAND_LINE}: '{key}': {error}") from None


def _assign(values: dict[str, Any], key: str, value: Any, origins: Origins, source: str) -> None:
    if key in SECTIONS and isinstance(value, dict):
        for name, inner in value.items():
            _assign(values, f"{key}.{name}", inner, origins, source)
        return
    if key.startswith("environment.") and values.get("environment") is not None:
        with suppress(ValueError):
            values["environment"] = spelt_out(values["environment"])
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise InputError(f"{source}: cannot set '{key}', because '{section}' holds a value.")
    values[name] = value
    origins.on_top[key] = source


def _validate(algorithm: Algorithm, given: dict[str, Any], origins: Origins) -> LoadedConfig:
    # A section whose keys are all commented out reads as null.
    present = {key: value for key, value in given.items() if value is not None}
    for section, defaults in ALGORITHM_DEFAULTS.get(algorithm, {}).items():
        if isinstance(values := present.get(section, {}), dict):
            present[section] = defaults | values
    present["data"] = task_data(present.get("environment"), present.get("data", {}))
    try:
        config = RunConfig.model_validate(present)
    except ValidationError as error:
        raise explain(error, origins) from None
    check_combinations(algorithm, config, origins)
    return LoadedConfig(algorithm, resolve_paths(config, origins), origins, given)

"""Makes the config's paths absolute, and refuses those that lead nowhere."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from flash.config import RUNS_FOLDER
from flash.config.origins import Origins
from flash.config.schema import RunConfig
from flash.errors import suggest

BUILT_IN_ENVIRONMENTS = ("gsm8k",)
DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".gz"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve_paths(config: RunConfig, origins: Origins) -> RunConfig:
    def resolved(key: str, value: str | None, resolve: "_Resolver") -> str | None:
        if value is None:
            return None
        try:
            return resolve(key, value, origins)
        except (OSError, ValueError) as error:
            raise origins.refuse(key, f"'{key}' is not a usable path: {error}.") from None

    data = {
        "train": resolved("data.train", config.data.train, _data),
        "eval": resolved("data.eval", config.data.eval, _data),
    }
    teacher = {"tokenizer": resolved("teacher.tokenizer", config.teacher.tokenizer, _tokenizer)}
    if config.teacher.url is None:
        teacher["model"] = resolved("teacher.model", config.teacher.model, _model)
    lora = {"init_from": resolved("lora.init_from", config.lora.init_from, _adapter)}
    return config.model_copy(
        update={
            "model": resolved("model", config.model, _model),
            "environment": resolved("environment", config.environment, _environment),
            "output": resolved("output", config.output, _output),
            "data": config.data.model_copy(update=data),
            "lora": config.lora.model_copy(update=lora),
            "teacher": config.teacher.model_copy(update=teacher),
        }
    )


def split_environment(spec: str) -> tuple[str, str | None]:
    """'file.py:name' to its file and name. The file's own path may hold colons."""
    file, colon, name = spec.rpartition(":")
    return (file, name) if colon and name.isidentifier() else (spec, None)


def data_files(source: str) -> list[Path]:
    """The file of that name if there is one, else the files that it matches as a pattern."""
    if Path(source).exists():
        return [Path(source)]
    # Folders that exist are taken by name too, whatever characters they hold.
    root = next(folder for folder in Path(source).parents if folder.is_dir())
    names = glob.glob(os.path.relpath(source, root), root_dir=root, recursive=True)  # noqa: PTH207
    # Excel keeps a lock file, ~$NAME, beside a workbook that is open.
    files = (root / name for name in sorted(names))
    return [file for file in files if file.is_file() and not file.name.startswith("~$")]


_Resolver = Callable[[str, str, Origins], str]


def _absolute(key: str, value: str, origins: Origins) -> Path:
    # Not resolve(): a symlink's own name is what tells a file's format.
    return Path(os.path.normpath(origins.folder(key) / os.path.expanduser(value)))  # noqa: PTH111


def _not_found(key: str, path: Path, origins: Origins, otherwise: str = "") -> Exception:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    advice = otherwise or f"Relative paths start from {origins.folder(key)}."
    return origins.refuse(
        key, f"'{key}' names {path}, which does not exist. {suggest(path.name, neighbours, advice)}"
    )


def _model(key: str, value: str, origins: Origins) -> str:
    path = _absolute(key, value, origins)
    if (path / "config.json").is_file():
        return str(path)
    if path.exists():
        raise origins.refuse(key, f"{path} has no config.json. Name the model's own folder.")
    if _HUB_NAME.fullmatch(value):
        return value
    raise _not_found(key, path, origins)


def _tokenizer(key: str, value: str, origins: Origins) -> str:
    path = _absolute(key, value, origins)
    return str(path) if path.is_dir() else _model(key, value, origins)


def _data(key: str, value: str, origins: Origins) -> str:
    path = _absolute(key, value, origins)
    if path.is_dir():
        raise origins.refuse(
            key, f"'{key}' names the folder {path}. Name a file in it, or several as in *.jsonl."
        )
    if data_files(str(path)):
        return str(path)
    if any(character in value for character in "*?["):
        raise origins.refuse(key, f"'{key}' names {path}, which matches no file. Check the path.")
    if _HUB_NAME.fullmatch(value) and path.suffix.lower() not in DATA_SUFFIXES:
        return value
    raise _not_found(key, path, origins)


def _environment(key: str, value: str, origins: Origins) -> str:
    if value in BUILT_IN_ENVIRONMENTS:
        return value
    file, name = split_environment(value)
    path = _absolute(key, file, origins)
    if path.is_file():
        return f"{path}:{name}" if name else str(path)
    built_in = f"Name a Python file, or a built-in: {', '.join(BUILT_IN_ENVIRONMENTS)}."
    raise _not_found(key, path, origins, suggest(value, BUILT_IN_ENVIRONMENTS, built_in))


def _adapter(key: str, value: str, origins: Origins) -> str:
    given = _absolute(key, value, origins)
    for path in (given, (RUNS_FOLDER / value).absolute()):
        for folder in (path, path / "adapter", path.parent / "checkpoints" / path.name):
            if (folder / "adapter_config.json").is_file():
                return str(folder)
        if path.exists():
            raise origins.refuse(
                key,
                f"{path} holds no adapter. Name a run that succeeded, one of a run's "
                "checkpoints as RUN/step-N, or a folder with adapter_config.json.",
            )
    raise _not_found(key, given, origins)


def _output(key: str, value: str, origins: Origins) -> str:
    return str(_absolute(key, value, origins))

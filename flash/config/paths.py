"""Makes the config's paths absolute, and refuses those that lead nowhere."""

import glob
import os
import re
import shlex
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from flash.config import RUNS_FOLDER
from flash.config.origins import Origins
from flash.config.revisions import folder_has_no_revision, revised_models
from flash.config.reward import parts_of
from flash.config.reward_parts import BUILT_INS, TASK_PREFIX, FunctionPart, JsonSchemaPart, Part
from flash.config.reward_parts import split_environment as split_environment
from flash.config.schema import RunConfig
from flash.errors import suggest

DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt", ".gz"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve_paths(config: RunConfig, origins: Origins) -> RunConfig:
    worker = config.worker.with_paths(lambda key, path: _absolute(key, path, origins))

    def resolved(key: str, value: str | None, resolve: "_Resolver") -> str | None:
        if value is None or worker.is_mounted(value):
            return value
        try:
            return resolve(key, value, origins)
        except (OSError, ValueError) as error:
            raise origins.refuse(key, f"'{key}' is not a usable path: {error}.") from None

    def located(key: str, part: Part) -> Part:
        paths = {}
        if isinstance(part, FunctionPart):
            paths["use"] = resolved(f"{key}.use", part.use, _environment)
        elif isinstance(part, JsonSchemaPart) and isinstance(part.definition, str):
            paths["definition"] = resolved(f"{key}.schema", part.definition, _file)
        return part.model_copy(update=paths)

    given = config.environment
    environment = (
        {name: located(f"environment.{name}", part) for name, part in given.items()}
        if isinstance(given, dict)
        else resolved("environment", given, _environment)
    )
    data = {
        "train": resolved("data.train", config.data.train, _data),
        "eval": resolved("data.eval", config.data.eval, _data),
    }
    teacher = {"tokenizer": resolved("teacher.tokenizer", config.teacher.tokenizer, _tokenizer)}
    if config.teacher.url is None:
        teacher["model"] = resolved("teacher.model", config.teacher.model, _model)
    lora = {"init_from": resolved("lora.init_from", config.lora.init_from, _adapter)}
    tools = {
        "functions": [
            resolved("tools.functions", one, _function) for one in config.tools.functions
        ],
        "mcp": [resolved("tools.mcp", one, _server) for one in config.tools.mcp],
    }
    config = config.model_copy(
        update={
            "model": resolved("model", config.model, _model),
            "environment": environment,
            "output": resolved("output", config.output, _output),
            "data": config.data.model_copy(update=data),
            "lora": config.lora.model_copy(update=lora),
            "teacher": config.teacher.model_copy(update=teacher),
            "tools": config.tools.model_copy(update=tools),
            "worker": worker,
        }
    )
    for key, model in revised_models(config.model_dump(include={"model", "teacher"})).items():
        if attrgetter(key)(config) and Path(model or "").is_absolute():
            raise origins.refuse(key, folder_has_no_revision(key, model))
    return config


def environment_file(config: RunConfig) -> tuple[Path, str | None] | None:
    """The file and the name in it, when `environment` is one Python file and nothing more."""
    spec = config.environment
    if not isinstance(spec, str) or spec in BUILT_INS or spec.startswith(TASK_PREFIX):
        return None
    file, name = split_environment(spec)
    return Path(file), name


def part_file(part: Part) -> Path | None:
    if isinstance(part, JsonSchemaPart) and isinstance(part.definition, str):
        return Path(part.definition)
    return Path(split_environment(part.use)[0]) if isinstance(part, FunctionPart) else None


def reward_files(config: RunConfig) -> list[Path]:
    """The Python and schema files that `environment` names."""
    return list(dict.fromkeys(filter(None, map(part_file, parts_of(config.environment).values()))))


def tool_files(config: RunConfig) -> list[Path]:
    """The Python files that `tools` names."""
    names = [*(split_environment(one)[0] for one in config.tools.functions), *config.tools.mcp]
    return [Path(name) for name in dict.fromkeys(names) if os.path.isfile(name)]  # noqa: PTH113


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
    if value.startswith(TASK_PREFIX):
        return value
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
    if value == "gsm8k" or value.startswith(TASK_PREFIX):
        return value
    file, name = split_environment(value)
    path = _absolute(key, file, origins)
    if path.is_file():
        return f"{path}:{name}" if name else str(path)
    if value in BUILT_INS:
        return value
    known = [*BUILT_INS, f"{TASK_PREFIX}{name or 'TASK'}"]
    built_in = f"Name a Python file, {TASK_PREFIX}TASK, or a built-in: {', '.join(BUILT_INS)}."
    raise _not_found(key, path, origins, suggest(value, known, built_in))


def _file(key: str, value: str, origins: Origins) -> str:
    path = _absolute(key, value, origins)
    if not path.is_file():
        raise _not_found(key, path, origins)
    return str(path)


def _function(key: str, value: str, origins: Origins) -> str:
    file, name = split_environment(value)
    return ":".join(filter(None, [_file(key, file, origins), name]))


def _server(key: str, value: str, origins: Origins) -> str:
    """A Python file, a URL, or a command, in which the words that name files become absolute."""
    if value.startswith(("http://", "https://")):
        return value
    is_script = _absolute(key, value, origins).is_file() or " " not in value
    if value.endswith(".py") and is_script:
        return _file(key, value, origins)
    paths = ((word, _absolute(key, word, origins)) for word in shlex.split(value))
    return shlex.join(str(path) if path.is_file() else word for word, path in paths)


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

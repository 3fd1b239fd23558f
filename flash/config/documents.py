"""YAML, TOML and JSON text to plain values, remembering each key's line."""

import json
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from flash.config.revisions import REVISION_KEYS
from flash.errors import InputError

MAX_CONFIG_BYTES = 1 << 20
MAX_VALUES = 20_000


@dataclass(frozen=True)
class Document:
    values: dict[str, Any]
    lines: dict[str, int]
    """Line numbers, by dotted key."""


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them: 1e-4 is one, 010 is ten, and dates and 1:30 are text."""


_RETYPED = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp", "value")}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _RETYPED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:int", re.compile(r"[-+]?[0-9]+(_[0-9]+)*$"), list("-+0123456789")
)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"),
    list("-+.0123456789"),
)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


class _Dumper(yaml.SafeDumper):
    """Also quotes text that only _Loader would take for a number, such as '1e-4'."""


for _first in "-+.0123456789":
    for _tag, _pattern in _Loader.yaml_implicit_resolvers[_first]:
        _Dumper.add_implicit_resolver(_tag, _pattern, [_first])


def read_document(path: Path) -> Document:
    text = _read_text(path)
    parse = {".toml": _parse_toml, ".json": _parse_json}.get(path.suffix.lower(), _parse_yaml)
    try:
        values, lines = parse(text, path)
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply, or refers to itself.") from None
    if values is None:
        values = {}
    if not isinstance(values, dict):
        raise InputError(f"{path}:1: should hold keys and values, such as 'model: NAME'.")
    return Document(values, lines)


def parse_value(text: str) -> Any:
    """A command-line value, typed as it would be in a YAML file."""
    return _parse_yaml(text, None)[0]


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: is over 1 MiB, too large for a config. Is it a data file?")
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None


def _parse_yaml(text: str, path: Path | None) -> tuple[Any, dict[str, int]]:
    line, advice = 1, "Check the indentation, and quote text that holds ':', '#' or brackets."
    try:
        root = yaml.compose(text, _Loader)
        lines = _key_lines(root, path)
        return root and _Loader("").construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, problem = (mark.line + 1 if mark else 1), error.problem or error.context
        if "'\\t'" in str(problem):
            advice = "Indent with spaces, not tabs."
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        # An explicit tag on the wrong text, such as !!int x, raises the plain ones.
        problem = str(error).splitlines()[0]
    place = f"{path}:{line}: " if path else ""
    raise InputError(f"{place}not valid YAML: {problem}. {advice}")


def _key_lines(root: yaml.Node | None, path: Path | None) -> dict[str, int]:
    """Refuses duplicate keys, of which YAML and JSON parsers keep the last in silence."""
    lines: dict[str, int] = {}
    pending = [("", root)]
    for _ in range(MAX_VALUES):
        if not pending:
            return lines
        prefix, node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += [(f"{prefix}{index}.", item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                name, line = f"{prefix}{key.value}", key.start_mark.line + 1
                if name in lines:
                    place = f"{path}:{line}: " if path else ""
                    raise InputError(
                        f"{place}duplicate key '{name}', also on line {lines[name]}. Keep one."
                    )
                lines[name] = line
                # The tag 1.10 and the commits 0123456 and 12e3456 look like numbers, but are names.
                if path and name in REVISION_KEYS and value.tag in _RETYPED:
                    value.tag = "tag:yaml.org,2002:str"
                if isinstance(value, yaml.CollectionNode) and len(prefix) < 1000:
                    pending.append((f"{name}.", value))
    raise InputError(f"{path or 'the value'}: holds too many values, or refers to itself.")


def _parse_json(text: str, path: Path) -> tuple[Any, dict[str, int]]:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{error.lineno}: not valid JSON: {error.msg}. Check commas and quotes."
        ) from None
    # json keeps no positions, but YAML reads the same text once tabs and odd characters are gone.
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    with suppress(yaml.YAMLError):
        return values, _key_lines(yaml.compose(printable, _Loader), path)
    return values, {}


_TOML_TABLE = re.compile(r"\s*\[([\w.\"' -]+)\]\s*(#.*)?$")
_TOML_KEY = re.compile(r"\s*([\w.\"' -]+)=")


def _parse_toml(text: str, path: Path) -> tuple[Any, dict[str, int]]:
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem, _, position = str(error).partition(" (at ")
        found = re.search(r"line (\d+)", position)
        line = found[1] if found else text.rstrip().count("\n") + 1
        is_duplicate = "overwrite" in problem or "twice" in problem or "Duplicate" in problem
        cause = "duplicate key. Keep one" if is_duplicate else f"not valid TOML: {problem}"
        raise InputError(f"{path}:{line}: {cause}.") from None
    lines: dict[str, int] = {}
    table = ""
    for number, row in enumerate(text.split("\n"), 1):
        if found := _TOML_TABLE.match(row):
            table = re.sub("[\"' ]", "", found[1]) + "."
            lines.setdefault(table[:-1], number)
        elif found := _TOML_KEY.match(row):
            lines.setdefault(table + re.sub("[\"' ]", "", found[1]), number)
    return values, lines

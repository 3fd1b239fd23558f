"""Gives columns their plain names, and adds those that `data.columns` maps."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from flash.data.cells import unpacked
from flash.data.rows import Row
from flash.errors import InputError, suggest

_ABSENT = object()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """' Ground Truth ' as a reward's argument would spell it: ground_truth."""
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def with_plain_names(row: Row) -> Row:
    """A column also keeps the name it has in the file, less the spaces around it."""
    if all(plain_name(name) == name for name in row.values):
        return row
    values: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for name, value in row.values.items():
        plain = plain_name(name)
        if plain not in row.values:
            other = spelt.setdefault(plain, name)
            if other != name:
                raise InputError(f"{row.place}: has both '{other}' and '{name}'. Rename one.")
            values[plain] = value
        values[name if name.strip() in row.values else name.strip()] = value
    return Row(row.place, values, row.size)


def with_mapped(row: Row, mapping: Mapping[str, str]) -> Row:
    if not mapping:
        return row
    values = {name: value for name, value in row.values.items() if name not in mapping}
    for name, path in mapping.items():
        if (value := _reach(row.values, path)) is not _ABSENT:
            values[name] = value
    return Row(row.place, values, row.size)


def has_field(row: Row, path: str) -> bool:
    return _reach(row.values, path) is not _ABSENT


def check_mapping(rows: list[Row], mapping: Mapping[str, str]) -> None:
    for name, path in mapping.items():
        if not any(has_field(row, path) for row in rows):
            advice = suggest(path, field_paths(rows[0].values), list_fields(rows[0]))
            raise InputError(
                f"{rows[0].place}: has no '{path}', which data.columns.{name} names. {advice}"
            )


def list_fields(row: Row) -> str:
    paths = [path[:60] for path in field_paths(row.values)]
    return f"Its columns are: {', '.join(paths[:30]) or 'none'}{', ...' * (len(paths) > 30)}."


def field_paths(value: Any, prefix: str = "", depth: int = 4) -> list[str]:
    """What a mapping could name. A list's first item stands for the others."""
    if depth and isinstance(value, list) and value and isinstance(value[0], dict):
        return field_paths(value[0], f"{prefix}0.", depth - 1)
    if depth and isinstance(value, dict):
        nested = (field_paths(inner, f"{prefix}{key}.", depth - 1) for key, inner in value.items())
        return [path for paths in nested for path in paths]
    return [prefix[:-1]]


def _reach(value: Any, path: str) -> Any:
    value = unpacked(value)
    head, dot, rest = path.partition(".")
    if isinstance(value, dict):
        # A flattened table has dots in its own column names.
        for name in (path, plain_name(path)):
            if name in value:
                return value[name]
        inner = value.get(head, value.get(plain_name(head), _ABSENT))
    elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", head):
        inner = value[int(head)] if -len(value) <= int(head) < len(value) else _ABSENT
    else:
        return _ABSENT
    return _reach(inner, rest) if dot else inner

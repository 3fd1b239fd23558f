"""A nested mapping to Hydra override strings, such that every value arrives unchanged."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_PLAIN_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_HYDRA_WORDS = {"true", "false", "null", "inf", "nan"}


@dataclass(frozen=True)
class New:
    """Marks a value, or a whole mapping, whose key is not in verl's YAML files."""

    value: Any


def build_overrides(tree: Mapping[str, Any]) -> list[str]:
    return [f"{'+' * is_new}{key}={quote(value)}" for key, value, is_new in leaves(tree)]


def leaves(tree: Any, key: str = "", is_new: bool = False) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(tree, New):
        yield from leaves(tree.value, key, True)
    elif isinstance(tree, Mapping):
        for name, branch in tree.items():
            yield from leaves(branch, f"{key}.{name}" if key else name, is_new)
    else:
        yield key, tree, is_new


def quote(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(quote, value))}]"
    if _PLAIN_WORD.fullmatch(value) and value.lower() not in _HYDRA_WORDS:
        return str(value)
    # Two parsers read a string. Each takes backslashes literally, except before its own syntax:
    # OmegaConf's is ${, and Hydra's is the quote. OmegaConf also takes ??? for a missing value.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    text = "?${oc.decode:'?'}?" if text == "???" else text
    text = re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + "\\'" * len(found[2]), text)
    return f"'{text}'"

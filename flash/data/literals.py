"""Reads the values in a tool call: JSON, Python's literals, Gemma's, and untyped text."""

import json
import re
from collections.abc import Callable
from typing import Any

_JSON = json.JSONDecoder(strict=False)
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_QUOTED = r"""('''|\"\"\")((?:\\.|[^\\])*?)\1|(['"])((?:\\.|(?!\3)[^\\\n])*)\3"""
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8})""")
_KINDS = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


class Scanner:
    """A place in a text. Its methods move past what they read, or raise ValueError."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text, self.position = text, position

    def sees(self, pattern: str) -> re.Match[str] | None:
        """What comes next, after any white space."""
        return re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self.text, self.position)

    def accept(self, pattern: str) -> re.Match[str] | None:
        if found := self.sees(pattern):
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        raise ValueError(pattern)

    def json(self) -> Any:
        self.accept("")
        value, self.position = _JSON.raw_decode(self.text, self.position)
        return value

    def literal(self) -> Any:
        """Templates mix the notations, as in `f(on=True, limits={"on": true})`."""
        if found := self.accept(r'<\|"\|>(.*?)<\|"\|>'):
            return found[1]
        if self.accept(r"\{"):
            return dict(self.items(self._entry, r"\}"))
        if found := self.accept(r"[\[(]"):
            return self.items(self.literal, r"\]" if found[0].endswith("[") else r"\)")
        if found := self.accept(rf"({'|'.join(_WORDS)})\b"):
            return _WORDS[found[1]]
        if found := self.accept(_QUOTED):
            return _unescaped(found[2] if found[1] else found[4])
        return self.json()

    def items(self, read: Callable[[], Any], closing: str) -> list[Any]:
        """Those up to the closing bracket, with commas between them."""
        items = []
        while not self.accept(closing):
            items.append(read())
            self.expect(rf",|(?={closing})")
        return items

    def _entry(self) -> tuple[str, Any]:
        bare = self.accept(r"""([^\s'"<:,{}][^<:,{}]*)""")
        key = bare[1].rstrip() if bare else self.literal()
        self.expect(":")
        return str(key), self.literal()


def loaded_or_text(text: str) -> Any:
    for read in (Scanner.json, Scanner.literal):
        scanner = Scanner(text)
        try:
            value = checked(read(scanner))
            scanner.expect(r"\Z")
        except (ValueError, RecursionError):
            continue
        return value
    return text


def checked(value: Any) -> Any:
    """Raises ValueError for what a JSON file cannot hold: NaN, infinity, or half a character."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def typed(text: str, name: str, parameters: dict[str, Any]) -> Any:
    """Some forms write 7 and "7" alike, so the tool's schema decides."""
    properties = parameters.get("properties")
    schema = properties.get(name) if isinstance(properties, dict) else None
    kinds, value = _kinds(schema, parameters), loaded_or_text(text)
    is_other_kind = kinds & _KINDS[type(value)] - {"string"}
    return text if "string" in kinds and not is_other_kind else value


def _kinds(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > 4:
        return set()
    kinds = {str(kind) for kind in _listed(schema.get("type"))}
    kinds = kinds.union(*(_KINDS[type(value)] for value in _listed(schema.get("enum"))))
    inner = [one for key in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        inner.append(target)
    return kinds.union(*(_kinds(one, root, depth + 1) for one in inner))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * (value is not None)


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text)
    # JSON writes a character beyond U+FFFF as two escapes.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")

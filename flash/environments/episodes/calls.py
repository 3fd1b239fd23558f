"""Finds the tool calls in a model's turn, in the forms that chat templates teach."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

EXAMPLE = '<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>'
_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^>\n]*)>")
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    is_untyped: bool = False
    """Whether every value came as text, whatever its type."""
    problem: str | None = None
    """Why it cannot be made, in words for the model."""

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def parse_calls(text: str, names: Collection[str] = ()) -> list[Call]:
    # A call that the model only thinks about is not made.
    rest, calls = text.rpartition("</think>")[2].partition("<think>")[0], []
    if _OPENING not in rest:
        return _bare_calls(rest.strip()) or _named_calls(rest.strip(), names)
    while _OPENING in rest:
        call, rest = _tagged_call(rest.partition(_OPENING)[2].lstrip())
        calls.append(call)
    return calls


def _tagged_call(text: str) -> tuple[Call, str]:
    """The call that the text starts with, and what follows it."""
    body, _, rest = text.partition(_CLOSING)
    if function := _FUNCTION.match(body):
        return Call(function[1], dict(_PARAMETER.findall(body)), is_untyped=True), rest
    try:
        # From the whole text, since a string may hold the closing tag.
        value, end = _JSON.raw_decode(text)
    except (ValueError, RecursionError):
        return _malformed("is not valid JSON"), rest
    return _from_json(value), text[end:]


def _bare_calls(text: str) -> list[Call]:
    """Llama and Mistral mark calls only with special tokens. Other JSON is an answer."""
    value = loaded_or_text(text)
    values = value if isinstance(value, list) else [value]
    shapes = ({"name", "arguments"}, {"name", "parameters"})
    if all(isinstance(v, dict) and set(v) - {"id", "type"} in shapes for v in values):
        return list(map(_from_json, values))
    return []


def _named_calls(text: str, names: Collection[str]) -> list[Call]:
    """Later Mistral models end a turn with each tool's name, perhaps an id, and its arguments."""
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    head = re.compile(rf"({either})(?:[A-Za-z0-9]{{9}})?(?=\{{)")
    calls: list[Call] = []
    position = 0
    while found := head.search(text, position):
        try:
            arguments, position = _JSON.raw_decode(text, found.end())
        except (ValueError, RecursionError):
            return [*calls, Call(found[1], problem="the call's arguments are not valid JSON.")]
        calls.append(Call(found[1], arguments))
    return calls if position == len(text) else []


def _from_json(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return _malformed("names no tool")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = loaded_or_text(arguments)
    if not isinstance(arguments, dict):
        return _malformed("has arguments that are not an object")
    return Call(value["name"], arguments)


def loaded_or_text(text: str) -> Any:
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        return text


def _malformed(fault: str) -> Call:
    return Call("", problem=f"the call {fault}. Write {EXAMPLE}")

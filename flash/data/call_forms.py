"""The forms in which model families write a tool call."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from json import JSONDecodeError
from typing import Any

from flash.data.literals import Scanner, checked, loaded_or_text, typed

EXAMPLE = '<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>'
NAME = r"[\w.-]+"
_INVOKE = r"(?:｜DSML｜ ?|atem:)"
_PYTHON_CALL = rf"({NAME}?)(?:\.call)?\("


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    is_untyped: bool = False
    """Whether every value came as text, whatever its type."""
    problem: str | None = None
    """Why it cannot be made, in words for the model."""
    id: str | None = None
    """Where the model wrote one of nine characters, as some of Mistral's do."""

    def with_types(self, parameters: dict[str, Any]) -> "ToolCall":
        if not self.is_untyped:
            return self
        arguments = {name: typed(text, name, parameters) for name, text in self.arguments.items()}
        return replace(self, arguments=arguments, is_untyped=False)

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class CallForm:
    opening: str
    closing: str
    """Both are patterns. A turn may end before the closing one, as at a stop string."""
    read_body: Callable[[Scanner], list[ToolCall]]
    advice: str
    """It names no special token, since a reply cannot hold one."""

    def read(self, scanner: Scanner) -> list[ToolCall]:
        """From just after the opening. What cannot be read is a call with a problem."""
        start, fault = scanner.position, "cannot be read"
        try:
            if calls := self.read_body(scanner):
                checked([[call.name, call.arguments] for call in calls])
                scanner.accept(self.closing)
                return calls
        except (ValueError, RecursionError) as error:
            if isinstance(error, JSONDecodeError) and self.advice in (_AS_JSON, _AS_HERMES):
                fault = "is not valid JSON"
        end = re.compile(rf"{self.closing}|(?={self.opening})|\Z").search(scanner.text, start)
        assert end
        scanner.position = end.end()
        return [ToolCall("", problem=f"the call {fault}. {self.advice}")]


def _named(name: Any, arguments: Any, call_id: Any = None) -> ToolCall:
    if isinstance(arguments, str):
        arguments = loaded_or_text(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError(name)
    is_usable = isinstance(call_id, str) and re.fullmatch("[A-Za-z0-9]{9}", call_id)
    return ToolCall(name, arguments, id=call_id if is_usable else None)


def _json_values(scanner: Scanner) -> list[Any]:
    values = [scanner.json()]
    while scanner.accept(r'[;,]?\s*(?=\{\s*")'):
        values.append(scanner.json())
    return [one for value in values for one in (value if isinstance(value, list) else [value])]


def _from_json(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError(value)
    given = (value[key] for key in ("arguments", "parameters", "args") if key in value)
    return _named(value.get("name"), next(given, {}), value.get("id"))


def _json(scanner: Scanner) -> list[ToolCall]:
    return list(map(_from_json, _json_values(scanner)))


def _elements(scanner: Scanner, opening: str, closing: str, end: str) -> list[re.Match[str]]:
    """Values are not escaped, so a closing tag counts only before the next element or the end."""
    value = rf"(?P<value>(?:(?!{opening.replace('?P<key>', '')}).)*?)"
    element = rf"{opening}{value}{closing}(?=\s*(?:{opening.replace('?P<key>', '')}|{end}|\Z))"
    found = list(iter(partial(scanner.accept, element), None))
    scanner.expect(rf"{end}|\Z" if found else end)
    return found


def _function(scanner: Scanner) -> list[ToolCall]:
    name = scanner.expect(r"([^>\n]+)>")[1]
    if scanner.sees(r"\{"):
        return [_named(name, scanner.json())]
    opening, end = r"<parameter=(?P<key>[^>\n]*)>", r"</function>|(?=</tool_call>)"
    found = _elements(scanner, opening, "</parameter>", end)
    values = {one["key"]: one["value"].removeprefix("\n").removesuffix("\n") for one in found}
    return [ToolCall(name, values, is_untyped=True)]


def _tagged(scanner: Scanner) -> list[ToolCall]:
    """Hermes's JSON, Qwen's XML and GLM's pairs all open with the same tag."""
    calls = []
    while scanner.accept("<function="):
        calls += _function(scanner)
    if calls or not (name := scanner.accept(rf"({NAME})")):
        return calls or _json(scanner)
    opening = r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>"
    found = _elements(scanner, opening, "</arg_value>", "(?=</tool_call>)")
    return [ToolCall(name[1], {one["key"]: one["value"] for one in found}, is_untyped=True)]


def _invocations(scanner: Scanner) -> list[ToolCall]:
    """DeepSeek's say of each value whether it is a string, and Muse's do not."""
    calls = []
    opening = rf'<{_INVOKE}parameter name="(?P<key>[^"]*)"(?: string="\w+")?>'
    while not scanner.sees(rf"</{_INVOKE}\w*calls>|\Z"):
        name = scanner.expect(rf'<{_INVOKE}invoke name="([^"]+)">')[1]
        found = _elements(scanner, opening, f"</{_INVOKE}parameter>", f"</{_INVOKE}invoke>")
        tags = [scanner.text[one.end("key") : one.start("value")] for one in found]
        values = {
            one["key"]: loaded_or_text(one["value"]) if "false" in tag else one["value"]
            for one, tag in zip(found, tags, strict=True)
        }
        calls.append(ToolCall(name, values, is_untyped=not any("string" in tag for tag in tags)))
    return calls


def _mistral(scanner: Scanner) -> list[ToolCall]:
    if head := scanner.accept(rf"({NAME})(?:\[CALL_ID\](\w*))?(?:\[ARGS\])?"):
        return [_named(head[1], scanner.json(), head[2])]
    return _json(scanner)


def _gemma(scanner: Scanner) -> list[ToolCall]:
    return [_named(scanner.expect(r"call:([\w.:-]+)")[1], scanner.literal())]


def _deepseek(scanner: Scanner) -> list[ToolCall]:
    head = scanner.expect(rf"function<｜tool▁sep｜>({NAME})\s*```json|({NAME})<｜tool▁sep｜>")
    return [_named(head[1] or head[2], scanner.json())]


def _python(scanner: Scanner) -> list[ToolCall]:
    """Some of LFM2's templates escape nothing in a string, so that is the second reading."""
    start = scanner.position
    try:
        return _python_calls(scanner, scanner.literal)
    except ValueError:
        scanner.position = start
    ends = r",\s*[\w-]+=|\)(?:,\s*[\w.-]+\(|\]\s*(?:<\||\Z))"
    inside = r"(?:(?!<\|tool_call_|</?function_calls>).)*?"

    def unescaped() -> Any:
        found = scanner.accept(rf"""(['"])({inside})\1(?={ends})""")
        return found[2] if found else scanner.literal()

    return _python_calls(scanner, unescaped)


def _python_calls(scanner: Scanner, read_value: Callable[[], Any]) -> list[ToolCall]:
    def argument() -> tuple[str, Any]:
        return scanner.expect(r"([\w-]+)\s*=")[1], read_value()

    def call() -> ToolCall:
        return ToolCall(scanner.expect(_PYTHON_CALL)[1], dict(scanner.items(argument, r"\)")))

    if scanner.accept(r"\["):
        return scanner.items(call, r"\]")
    calls = [call()]
    while scanner.accept(rf"[,;]?\s*(?={_PYTHON_CALL})"):
        calls.append(call())
    return calls


def _json_or_python(scanner: Scanner) -> list[ToolCall]:
    return _json(scanner) if scanner.sees(r"\[?\s*\{") else _python(scanner)


_AS_JSON = "Write the tool's name, and its arguments as a JSON object."
_AS_PYTHON = 'Write NAME(argument="value"), with a name and a literal value for each argument.'
_AS_TAGS = "Close each tag, and write nothing between the arguments."
_AS_HERMES = f"Write {EXAMPLE}"
FORMS = (
    CallForm(r"<tool_call>(?=\s*(?:<function=|[\w.-]+\s*<))", "</tool_call>", _tagged, _AS_TAGS),
    CallForm("<tool_call>", "</tool_call>", _tagged, _AS_HERMES),
    CallForm("<function=", r"</function>(?:\s*</tool_call>)?|</tool_call>", _function, _AS_TAGS),
    CallForm(rf"<{_INVOKE}\w*calls>", rf"</{_INVOKE}\w*calls>", _invocations, _AS_TAGS),
    CallForm(r"\[TOOL_CALLS\]", "(?!)", _mistral, _AS_JSON),
    CallForm(r"<\|tool_call>", r"<tool_call\|>", _gemma, "Write call:NAME{argument:value}."),
    CallForm(
        r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>|<｜tool▁calls▁begin｜>",
        r"(?:```\s*)?<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?",
        _deepseek,
        _AS_JSON,
    ),
    CallForm(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _json_or_python, _AS_PYTHON),
    CallForm("<function_calls>", "</function_calls>", _json_or_python, _AS_PYTHON),
    CallForm(r"<\|python_tag\|>", "(?!)", _json_or_python, _AS_JSON),
    CallForm(
        rf"(?:<\|message_model\|>(?:{NAME})?)?<\|content_invoke_tool_json\|>",
        r"(?=<\|end_message\|>)",
        _json,
        _AS_JSON,
    ),
)


def addressed_call(scanner: Scanner, name: str) -> list[ToolCall]:
    """In gpt-oss's harmony format, a message's header names the tool, and its body is JSON."""
    form = CallForm(
        r"<\|start\|>",
        r"(?=<\|(?:call|end)\|>)",
        lambda body: [_named(name, body.json())],
        _AS_JSON,
    )
    return [replace(call, name=name) for call in form.read(scanner)]


def unmarked_calls(scanner: Scanner, names: Collection[str]) -> list[ToolCall]:
    """Llama's calls are an answer that starts with one. Other JSON is only an answer."""
    with suppress(ValueError, RecursionError):
        values = _json_values(Scanner(scanner.text, scanner.position))
        shapes = ({"name", "arguments"}, {"name", "parameters"})
        if values and all(
            isinstance(v, dict) and set(v) - {"id", "type"} in shapes for v in values
        ):
            return CallForm("(?!)", "(?!)", _json, _AS_JSON).read(scanner)
    known = "|".join(map(re.escape, names)) or "(?!)"
    as_json = (
        rf"""\[?\s*\{{[^{{}}]*?name["']\s*:\s*["'](?:{known})["']\W*(?:arguments|parameters)"""
    )
    if scanner.sees(rf"{as_json}|\[\s*(?:{known})\("):
        advice = _AS_JSON if scanner.sees(as_json) else _AS_PYTHON
        return CallForm("(?!)", "(?!)", _json_or_python, advice).read(scanner)
    return []

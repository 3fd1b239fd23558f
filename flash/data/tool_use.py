"""Puts tool definitions and calls, as each API spells them, in the shape that templates expect."""

from typing import Any

from flash.data.cells import BrokenValue, is_empty, unpacked

_SCHEMAS = ("input_schema", "inputSchema", "parameters")
_ARGUMENTS = ("arguments", "parameters", "input", "args")


def read_tools(value: Any) -> list[Any] | None:
    tools = unpacked(value)
    if is_empty(tools):
        return None
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        raise BrokenValue("should be a list of tool definitions, but is not valid JSON")
    tools = [unpacked(tool) for tool in tools] if isinstance(tools, list) else [tools]
    # A column of this name may also be a mere label, such as "calculator".
    return list(map(_tool, tools)) if all(isinstance(tool, dict) for tool in tools) else None


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = unpacked(value) or []
    return [_call(unpacked(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI's clients send it, which is how the model will see it in use."""
    is_wrapped = isinstance(unpacked(tool.get("function")), dict)
    if not is_wrapped and "name" not in tool:
        return tool
    given = unpacked(tool["function"]) if is_wrapped else tool
    function = dict(
        ("parameters", unpacked(value)) if key in _SCHEMAS else (key, value)
        for key, value in given.items()
        if is_wrapped or key != "type"
    )
    if is_wrapped and "type" in tool:
        return tool | {"function": function}
    return {"type": "function", "function": function}


def _call(call: Any) -> dict[str, Any]:
    function = unpacked(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenValue("has a tool call with no function name")
    # OpenAI keeps arguments as JSON text, which a template would quote a second time.
    arguments = unpacked(next(filter(None, map(function.get, _ARGUMENTS)), {}))
    kept = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments}
    return kept | {"type": "function", "function": function}

"""Puts OpenAI's and ShareGPT's turns, tools and images in the shape that templates expect."""

import re
from typing import Any

from flash.data.cells import as_text, is_empty, unpacked
from flash.data.image_sources import IMAGE_PARTS, held
from flash.data.prompts import Message, as_parts
from flash.errors import count

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
    "function_response": "tool",
}
MARKER = "<image>"
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_SPELT_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_REWRITTEN = ("role", "from", "content", "value", "tool_calls", "function_call")


class BrokenValue(Exception):
    """What is wrong with a value. The caller knows its row and column."""


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def spells_turns(value: Any) -> bool:
    """Whether a cell starts as a list of messages does, even if it is broken further on."""
    return isinstance(value, str) and bool(_SPELT_TURNS.match(value))


def is_assistants(turn: Any) -> bool:
    speaker = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    return ROLES.get(str(speaker).strip().lower()) == "assistant"


def read_turns(value: Any) -> list[Message]:
    if not isinstance(value, list):
        cause = "is not valid JSON" if isinstance(value, str) else "is something else"
        raise BrokenValue(f"should be a list of messages with a role and content, but {cause}")
    messages = []
    for number, turn in enumerate(value, 1):
        try:
            messages.append(_message(turn))
        except BrokenValue as error:
            raise BrokenValue(f"has a turn, number {number}, that {error}") from None
    return messages


def read_tools(value: Any) -> list[Any] | None:
    tools = unpacked(value)
    if is_empty(tools):
        return None
    if isinstance(tools, dict):
        return [tools]
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        raise BrokenValue("should be a list of tool definitions, but is not valid JSON")
    tools = [unpacked(tool) for tool in tools] if isinstance(tools, list) else [tools]
    # A column of this name may also be a mere label, such as "calculator".
    return tools if all(isinstance(tool, dict) for tool in tools) else None


def place_images(messages: list[Message], column: list[Any]) -> tuple[list[Message], list[Any]]:
    """The messages, with a bare image part for each image, and the images in that order.

    The column's images go where parts with no image or markers call for one, or else come first.
    """
    if column:
        messages = [_with_markers_as_parts(m) if m["role"] == "user" else m for m in messages]
    parts = [part for m in messages for part in as_parts(m["content"]) if part["type"] == "image"]
    waiting = [part for part in parts if part.get("image") is None]
    if column and not parts:
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            raise BrokenValue("has no user turn to show its image in")
        parts = waiting = [{"type": "image"} for _ in column]
        first["content"] = [*waiting, *as_parts(first["content"])]
    if len(waiting) != len(column):
        raise BrokenValue(_mismatch(len(waiting), len(column)))
    for part, image in zip(waiting, column, strict=True):
        part["image"] = held(image)
    return messages, [part.pop("image") for part in parts]


def check_no_marker(messages: list[Message]) -> None:
    """Among rows with images, a marker with none behind it means that the image was lost."""
    asked = (message["content"] for message in messages if message["role"] == "user")
    if markers := sum(text.count(MARKER) for text in asked):
        raise BrokenValue(_mismatch(markers, 0))


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BrokenValue("is not an object with a role and content")
    speaker = turn.get("role") or turn.get("from")
    if not isinstance(speaker, str):
        raise BrokenValue("has no role")
    speaker = speaker.strip().lower()
    if speaker not in ROLES:
        raise BrokenValue(f"has the role '{speaker:.40}', not system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    elif not calls and "content" not in turn and "value" not in turn:
        raise BrokenValue("has no content")
    message: Message = {"role": ROLES[speaker], "content": _content(content, ROLES[speaker])}
    if calls := unpacked(calls):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    # Templates test whether a key is there, so a null one must not be.
    return message | {k: v for k, v in turn.items() if k not in _REWRITTEN and v is not None}


def _content(content: Any, role: str) -> str | list[dict[str, Any]]:
    if not isinstance(content, list) or role == "tool" or not any(map(_is_image, content)):
        return _text(content, role)
    if role != "user":
        raise BrokenValue("has an image, which only a user's turn can show")
    return [
        {"type": "image", "image": held(part)}
        if _is_image(part)
        else {"type": "text", "text": _text([part], role)}
        for part in content
    ]


def _is_image(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type", "image" if part.get("image") else "text") in IMAGE_PARTS


def _text(content: Any, role: str) -> str:
    """Text templates would print null as 'None', and a list of parts with its brackets."""
    if not isinstance(content, list):
        return as_text(content)
    kinds = [part.get("type", "text") if isinstance(part, dict) else "text" for part in content]
    are_parts = all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
    if role == "tool" and not are_parts:
        return as_text(content)
    if other := [kind for kind in kinds if kind not in _TEXT_PARTS]:
        raise BrokenValue(f"has a part of type '{other[0]}', and Flash trains on text and images")
    texts = [p.get("text", p.get("refusal")) if isinstance(p, dict) else p for p in content]
    if not all(isinstance(text, str) for text in texts):
        raise BrokenValue("has a part with no text")
    return "".join(map(str, texts))


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenValue("has a tool call with no function name")
    # OpenAI keeps arguments as JSON text, which a template would quote a second time.
    arguments = unpacked(function.get("arguments") or {})
    kept = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments}
    return kept | {"type": "function", "function": function}


def _mismatch(places: int, images: int) -> str:
    return f"calls for {count(places, 'image')} from the row's image column, which has {images}"


def _with_markers_as_parts(message: Message) -> Message:
    parts = []
    for part in as_parts(message["content"]):
        if part["type"] != "text":
            parts.append(part)
            continue
        for number, text in enumerate(part["text"].split(MARKER)):
            parts += [{"type": "image"}] * bool(number) + as_parts(text) * bool(text)
    has_image = any(part["type"] == "image" for part in parts)
    return message | {"content": parts} if has_image else message

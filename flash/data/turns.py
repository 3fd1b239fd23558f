"""Puts the turns and images of each chat format in the shape that templates expect."""

import re
from typing import Any

from flash.data.cells import BrokenValue, as_text
from flash.data.flags import read_flags
from flash.data.image_sources import IMAGE_PARTS, held
from flash.data.prompts import Message, as_parts
from flash.data.tool_use import read_calls
from flash.errors import count

_CALLERS = ("function_call", "tool_call", "tool_calls")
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
    "ai": "assistant",
    **dict.fromkeys(_CALLERS, "assistant"),
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
    **dict.fromkeys(
        ("function_response", "function_result", "tool_response", "tool_result"), "tool"
    ),
}
MARKER = "<image>"
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_TEXT_KEYS = ("text", "refusal", "value", "content", "thinking", "reasoning")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use")
_MEDIA_PARTS = (
    *("audio", "audio_url", "input_audio", "output_audio"),
    *("video", "video_url", "input_video"),
)
_SPELT_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_REWRITTEN = ("role", "from", "content", "value", "tool_calls", "function_call")


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def spells_turns(value: Any) -> bool:
    """Whether a cell starts as a list of messages does, even if it is broken further on."""
    return isinstance(value, str) and bool(_SPELT_TURNS.match(value))


def role_of(turn: Any) -> str | None:
    return ROLES.get(_speaker(turn) or "")


def is_assistants(turn: Any) -> bool:
    return role_of(turn) == "assistant"


def read_turns(value: Any, notes: set[str] | None = None) -> list[Message]:
    """`notes` gains a sentence for each training flag that cannot be followed as it stands."""
    if not isinstance(value, list):
        cause = "is not valid JSON" if isinstance(value, str) else "is something else"
        raise BrokenValue(f"should be a list of messages with a role and content, but {cause}")
    messages: list[Message] = []
    for number, turn in enumerate(value, 1):
        try:
            *results, message = _messages(turn, set() if notes is None else notes)
        except BrokenValue as error:
            raise BrokenValue(f"has a turn, number {number}, that {error}") from None
        # Formats that give each call a turn of its own mean one turn of the model's.
        if _speaker(turn) in _CALLERS and messages and _goes_on(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages += [*results, message]
    return messages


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


def _speaker(turn: Any) -> str | None:
    speaker = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    return speaker.strip().lower().replace("-", "_") if isinstance(speaker, str) else None


def _goes_on(last: Message, call: Message) -> bool:
    is_bare = not any(call.get(key) for key in ("content", "reasoning_content"))
    is_alike = (last.get("weight") == 0) == (call.get("weight") == 0)
    return last["role"] == "assistant" and is_bare and is_alike


def _messages(turn: Any, notes: set[str]) -> list[Message]:
    """Several where a user's turn carries the results of calls, as in Anthropic's format."""
    if not isinstance(turn, dict):
        raise BrokenValue("is not an object with a role and content")
    if (speaker := _speaker(turn)) is None:
        raise BrokenValue("has no role")
    if (role := ROLES.get(speaker)) is None:
        raise BrokenValue(f"has the role '{speaker:.40}', not system, user, assistant or tool")
    content = turn.get("content", turn.get("value"))
    calls = read_calls(turn.get("tool_calls") or turn.get("function_call"))
    if speaker in _CALLERS and not calls:
        content, calls = None, read_calls(content)
        if not calls:
            raise BrokenValue("has the role of a tool call, but holds none")
    elif not calls and "content" not in turn and "value" not in turn:
        raise BrokenValue("has no content")
    # Templates test whether a key is there, so a null one must not be.
    kept = {
        key: value for key, value in turn.items() if key not in _REWRITTEN and value is not None
    }
    kept |= read_flags(turn, role, notes)
    if isinstance(content, dict) and role != "tool" and _is_lone_part(content):
        content = [content]
    results: list[Message] = []
    if isinstance(content, list) and role == "assistant":
        content, thoughts = _taken(content, _REASONING_PARTS)
        content, parts = _taken(content, _CALL_PARTS)
        calls += read_calls([part.get("value", part.get("tool_call", part)) for part in parts])
        if thoughts:
            kept["reasoning_content"] = "".join(map(_part_text, thoughts))
    elif isinstance(content, list) and role == "user":
        content, parts = _taken(content, ("tool_result",))
        results = list(map(_result, parts))
        if results and not content:
            return results
    message: Message = {"role": role, "content": _content(content, role)}
    return [*results, message | ({"tool_calls": calls} if calls else {}) | kept]


def _is_lone_part(content: dict[str, Any]) -> bool:
    """Any other object is the turn's text, as JSON."""
    is_text = content.keys() == {"type", "text"} and content["type"] == "text"
    return is_text or _is_media(content)


def _is_media(part: Any) -> bool:
    """A tool may also return a record that merely describes a video."""
    if not isinstance(part, dict) or part.get("type") not in _MEDIA_PARTS:
        return False
    return any(key in part for key in (*_MEDIA_PARTS, "data", "source", "value"))


def _taken(parts: list[Any], kinds: tuple[str, ...]) -> tuple[list[Any], list[Any]]:
    """The other parts, and those of these kinds."""
    taken = [part for part in parts if isinstance(part, dict) and part.get("type") in kinds]
    return [part for part in parts if part not in taken], taken


def _result(part: dict[str, Any]) -> Message:
    kept = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
    return {"role": "tool", "content": _text(part.get("content", part.get("value")), "tool")} | kept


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
    if role == "tool" and not (content and are_parts) and not any(map(_is_media, content)):
        return as_text(content)
    if other := [kind for kind in kinds if kind not in _TEXT_PARTS]:
        raise BrokenValue(f"has a part of type '{other[0]}', and Flash trains on text and images")
    return "".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    texts = map(part.get, _TEXT_KEYS) if isinstance(part, dict) else [part]
    if (text := next((text for text in texts if isinstance(text, str)), None)) is None:
        raise BrokenValue("has a part with no text")
    return text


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

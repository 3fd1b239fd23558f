"""Finds what a row's author wrote and a chat template left out, and words that for the user."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from flash.data.dialect import Dialect
from flash.data.prompts import Message, as_parts, message_text

_NAMES = {"system": "a system prompt", "user": "a user's text", "tool": "a tool's result"}
_NOT_WORDS = re.compile(r"\W+")
_MARKER = re.compile(r"\s*(<[|\uff5c][^\s<>]+>|<(s|bos|start_of_turn|BOS_TOKEN)>|\[(INST|gMASK)\])")

# Each is a warning that counts its rows.
_IN = "In {rows} (first: {first}),"
NO_ROOM_TO_REASON = (
    f"{_IN} the reasoning is not trained, because the prompt tells the model not to reason. To "
    "train it, switch thinking on in data.chat_template_kwargs, as in enable_thinking: true."
)
NO_PLACE_FOR_REASONING = (
    f"{_IN} the reasoning is not trained, because the chat template has no place for it. To train "
    "it as text, put it in the turn's content."
)
EARLIER_REASONING = (
    f"{_IN} the chat template leaves the reasoning of earlier turns out of the prompt, as it will "
    "when the model is used."
)
CALLS_APART = (
    f"{_IN} each of a turn's calls became a turn of its own, followed by its result. The chat "
    "template writes only one call in a turn."
)
END_INSIDE = (
    f"{_IN} an answer holds a token at which generation stops, so the model cannot write what "
    "follows it. Remove that token from the text."
)
ALREADY_RENDERED = (
    f"{_IN} the prompt is already in the chat template's format, and is used as it is."
)
RENDERED_TWICE = (
    f"{_IN} a user's text starts with a chat template's marker, but is not a whole prompt in this "
    "model's format, so the template is put around it. Give the messages without their markers."
)
SEVERAL_SEQUENCES = (
    f"{_IN} the chat template rewrites earlier turns. Each turn is trained as the model would "
    "sample it, in a sequence with its own prompt, which takes more tokens."
)


def dropped_on_resuming(cause: str) -> str:
    cause = cause.replace("{", "{{").replace("}", "}}")
    return f"Dropped {{rows}} (first: {{first}}) that cannot be trained on, because {cause}."


def unread_setting(name: str) -> str:
    name = name[:40].replace("{", "{{").replace("}", "}}")
    return f"{_IN} chat_template_kwargs has '{name}', which the chat template does not use."


def left_out(what: str) -> str:
    return (
        f"{_IN} the chat template leaves out {what}. Choose a model whose template writes it, or "
        "set data.chat_template."
    )


def starts_with_marker(messages: list[Message]) -> bool:
    """Whether the first question seems to have been through some chat template already."""
    first = next((message for message in messages if message["role"] == "user"), {})
    return bool(_MARKER.match(message_text(first)))


def missing_from(prompt: str, messages: list[Message], dialect: Dialect) -> Iterator[str]:
    """What the prompt should show of these messages, and does not."""
    for message in messages:
        if message["role"] == "assistant":
            reasoning, message = dialect.split(message)
            if not holds(prompt, reasoning):
                yield EARLIER_REASONING
            if missing_call(prompt, message):
                yield left_out("a tool call")
        parts = as_parts(message.get("content") or "")
        if not all(holds(prompt, part.get("text", "")) for part in parts):
            yield left_out(_NAMES.get(message["role"], "an assistant's text"))


def missing_call(text: str, turn: Message) -> str | None:
    """The name of a call whose name or arguments are not in the text."""
    if not turn.get("tool_calls"):
        return None
    functions = [call["function"] for call in turn["tool_calls"]]
    times = Counter(function["name"] for function in functions)
    for function in functions:
        name, values = function["name"], _strings(function.get("arguments"))
        if text.count(name) < times[name] or not all(holds(text, value) for value in values):
            return str(name)
    return None


def holds(text: str, piece: str) -> bool:
    """A template may trim a piece, indent it, or quote it as JSON."""
    if (piece := piece.strip()) in text:
        return True
    words = _words(text)
    spellings = (piece, json.dumps(piece, ensure_ascii=False), json.dumps(piece))
    return any(_NOT_WORDS.sub("", spelling) in words for spelling in spellings)


@lru_cache(maxsize=1)
def _words(text: str) -> str:
    """Many pieces may be looked for in one long prompt."""
    return _NOT_WORDS.sub("", text)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)

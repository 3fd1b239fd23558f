"""Has a chat template write made-up tool calls, to learn how it writes them and what follows."""

from dataclasses import dataclass
from typing import Any

from flash.data.call_forms import ToolCall
from flash.data.chat import Chat
from flash.data.dialect import shared_length
from flash.data.prompts import Message
from flash.data.reply_parts import left_open, split_reply, whole_tags

MARK = "Qxplain7"
QUESTION: Message = {"role": "user", "content": "Hello"}
_ARGUMENTS = {"days": 3, "port": MARK}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "description": "Days."},
        "port": {"type": "string", "description": "Port."},
    },
}


@dataclass(frozen=True)
class WrittenCalls:
    text: str
    """From the start of the turn that makes them, to the end of the next prompt."""
    end: int | None
    """Where the calls end. None if they were not read back as they were given."""


def made_up_tool(name: str) -> dict[str, Any]:
    described = {"name": name, "description": "Tides.", "parameters": _PARAMETERS}
    return {"type": "function", "function": described}


def made_up_result(text: str, number: int = 0) -> Message:
    # Mistral's templates insist on an id of nine characters.
    return {"role": "tool", "name": "tool", "tool_call_id": f"call{number:05}", "content": text}


def write_calls(chat: Chat, replies: list[Message], most: int | None) -> WrittenCalls | None:
    """With a call for each of the first results. None if the template writes no such calls."""
    results = [reply for reply in replies if reply["role"] == "tool"][:most]
    calls = [
        ToolCall(result["name"], _ARGUMENTS).as_message_part() | {"id": result["tool_call_id"]}
        for result in results
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    try:
        whole = chat.render_prompt([QUESTION, turn, *replies])
        answered = chat.render([QUESTION, {"role": "assistant", "content": MARK}])
    except Exception:  # A template is a program, and may raise anything.
        return None
    if MARK not in whole:
        return None
    prompt = whole_tags(whole[: shared_length(whole, answered)])
    return _read_back(left_open(prompt) + whole[len(prompt) :], results)


def _read_back(text: str, results: list[Message]) -> WrittenCalls:
    names = {result["name"] for result in results}
    for part in split_reply(text, names):
        calls = [call.with_types(_PARAMETERS) for call in part.calls]
        if any(call.name not in names or call.arguments != _ARGUMENTS for call in calls):
            break
        if calls and MARK not in text[part.end :]:
            return WrittenCalls(text, part.end)
    return WrittenCalls(text, None)

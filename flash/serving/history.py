"""Turns OpenAI's messages into the turns that the model's template reads."""

import json
import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import groupby
from typing import Any

from flash.data.chat import Chat
from flash.data.prompts import Message, message_text
from flash.environments.episodes.renderer import TurnRenderer
from flash.serving.bodies import Body, refuse

_MARK = "Qxplain"


class History:
    def __init__(self, chat: Chat, renderer: TurnRenderer) -> None:
        self._renderer = renderer

        def shows(calls: int, as_text: bool) -> bool:
            marked = [("tool", {"text": f"{_MARK}{n}"}) for n in range(calls)]
            turn = calling(*marked)
            turns = [
                {"role": "user", "content": "Hello"},
                _arguments_as_text(turn) if as_text else turn,
            ]
            try:
                return f"{_MARK}{calls - 1}" in chat.render(turns)
            except Exception:  # A template is a program, and can raise anything.
                return False

        self._takes_objects = shows(1, False)
        self._takes_text = not self._takes_objects and shows(1, True)
        has_calls = self._takes_objects or self._takes_text
        self._takes_one_call = has_calls and not shows(2, self._takes_text)

    def turns(self, messages: list[Body]) -> list[Message]:
        given = list(map(_turn, messages))
        turns: list[Message] = []
        names: dict[str, str] = {}
        ordered = _one_call_a_turn(given) if self._takes_one_call else given
        for are_results, run in groupby(ordered, lambda turn: turn["role"] == "tool"):
            if are_results:
                # OpenAI's API names a result's call, and most templates its tool.
                named = [{"name": names.get(t.get("tool_call_id", ""), "tool")} | t for t in run]
                turns += self._renderer.replies(named)
                continue
            for turn in run:
                names |= {one["id"]: one["function"]["name"] for one in turn.get("tool_calls", ())}
                turns.append(self.with_calls_shown(turn))
        return turns

    def with_calls_shown(self, turn: Message) -> Message:
        if self._takes_objects or "tool_calls" not in turn:
            return turn
        if self._takes_text:
            return _arguments_as_text(turn)
        # The template has no place for calls, so they are text, as training asked for them.
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"])
        lines = [message_text(turn), *(f"<tool_call>{call}</tool_call>" for call in calls)]
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, lines))}


def calling(*calls: tuple[str, Body]) -> Message:
    parts = [_as_call(name, arguments, f"call{n:05}") for n, (name, arguments) in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": parts}


def _turn(message: Body) -> Message:
    turn = {key: value for key, value in message.items() if value is not None}
    if turn["role"] == "function" or "function_call" in turn:
        raise refuse("messages", "has a 'function_call' or its result. Use 'tool_calls'.")
    turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
    parts = turn.get("content")
    if not isinstance(parts, list) or all(part["type"] == "text" for part in parts):
        turn["content"] = message_text(turn)
    elif turn["role"] == "tool":
        raise refuse("messages", "has an image in a tool's result. Put it in a user's message.")
    else:
        turn["content"] = [part if part["type"] == "text" else {"type": "image"} for part in parts]
    if reasoning := turn.pop("reasoning", None):
        turn.setdefault("reasoning_content", reasoning)
    if "tool_call_id" in turn:
        turn["tool_call_id"] = _usable_id(turn["tool_call_id"])
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [None]))
    return turn


def _call(call: Any) -> Body:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            # OpenAI keeps them as JSON text, which a template would quote a second time.
            if isinstance(arguments, str):
                try:
                    arguments = json.loads(arguments or "{}")
                except (ValueError, RecursionError):
                    arguments = None
            if isinstance(arguments, dict):
                return _as_call(name, arguments, _usable_id(call.get("id")))
    raise refuse("messages", "has 'tool_calls' that are not each a name and a JSON object.")


def _as_call(name: str, arguments: Body, call_id: str) -> Body:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _usable_id(given: Any) -> str:
    """Mistral's templates insist on nine letters and digits."""
    is_usable = re.fullmatch("[A-Za-z0-9]{9}", str(given))
    return str(given) if is_usable else blake2b(ascii(given).encode()).hexdigest()[:9]


def _arguments_as_text(turn: Message) -> Message:
    """DeepSeek's templates join them to text, and some look for calls only without content."""
    calls = []
    for call in turn["tool_calls"]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return turn | {"content": turn["content"] or None, "tool_calls": calls}


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Llama's templates refuse a second call, and gpt-oss's drops it. It goes before its result."""
    waiting: dict[str, Body] = {}
    rest: Message = {}
    for turn in turns:
        if len(turn.get("tool_calls", ())) > 1 and not waiting:
            waiting, rest = {call["id"]: call for call in turn["tool_calls"]}, turn
            if len(waiting) == len(turn["tool_calls"]):
                continue
        if call := waiting.pop(turn.get("tool_call_id", ""), None):
            yield rest | {"tool_calls": [call]}
            rest = calling()
        elif waiting:
            break
        yield turn
    if waiting:
        raise refuse("messages", "has 'tool_calls' that are not each followed by their own result.")

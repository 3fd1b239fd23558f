"""How earlier releases read tool calls: from text that had lost its special tokens."""

import re
from collections.abc import Collection

from flash.data.call_forms import EXAMPLE
from flash.data.call_forms import ToolCall as Call
from flash.data.literals import loaded_or_text
from flash.data.reply_parts import split_reply

__all__ = ["EXAMPLE", "Call", "loaded_or_text", "parse_calls"]


def parse_calls(text: str, names: Collection[str] = ()) -> list[Call]:
    text = text.rpartition("</think>")[2].partition("<think>")[0].strip()
    parts = (p for p in split_reply(text, [*names] or [""]) if not p.text.startswith("<function="))
    if calls := [call for part in parts for call in part.calls]:
        return [Call(call.name, call.arguments, call.is_untyped, call.problem) for call in calls]
    # Mistral's calls end the turn, each with a name, perhaps an id, and the arguments.
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    head = re.compile(rf"({either})(?:[A-Za-z0-9]{{9}})?(?=\{{)")
    while found := head.search(text):
        marked = f"[TOOL_CALLS]{found[1]}{text[found.end() :]}"
        part = next(split_reply(marked))
        calls, text = calls + part.calls, marked[part.end :]
    return [] if text else calls

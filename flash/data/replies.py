"""Reads a sampled turn into its answer, its reasoning and its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flash.data.chat import Chat


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why it cannot be made, in words for the model."""


@dataclass(frozen=True)
class Reply:
    content: str
    """The answer. The text of a call that has a `problem` stays in it."""
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)


class ReplyReader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    def read(
        self,
        tokens: Sequence[int],
        tools: Sequence[Any] | None = None,
        prompt: Sequence[int] = (),
        is_partial: bool = False,
    ) -> Reply:
        """`tokens` were sampled after `prompt`, which may have opened the reasoning.

        They may include a special end token. Calls are read only where there are `tools`, whose
        schemas give the arguments their types. With `is_partial` more tokens are to come: the
        content and the reasoning are then the start of what they will be, and there are no calls.
        """
        text = self._chat.decode(tokens)
        if self._chat.decode(prompt[-8:]).rstrip().endswith("<think>"):
            text = "<think>" + text
        if is_partial:
            text = text.rstrip("\ufffd")
            head, opening, tail = text.rpartition("<")
            if any(tag.startswith(tail) for tag in ("think", "/think", "tool_call")):
                text = head if opening else text
        reasoning = ""
        if text.lstrip().startswith("<think>"):
            reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        content, *bodies = text.split("<tool_call>") if tools else [text]
        calls = []
        for body in [] if is_partial else bodies:
            try:
                value = json.loads(body.partition("</tool_call>")[0])
                calls.append(ToolCall(value["name"], value["arguments"]))
            except (ValueError, KeyError, TypeError):
                calls.append(ToolCall("", problem="the call is not valid JSON."))
                content += f"<tool_call>{body}"
        return Reply(content.strip(), reasoning.strip() or None, calls)

"""Reads a sampled turn into its answer, its reasoning and its tool calls."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from flash.data.call_forms import ToolCall
from flash.data.chat import Chat
from flash.data.reply_parts import Part, left_open, settled_parts, split_reply

__all__ = ["Reply", "ReplyReader", "ToolCall", "reader_of"]

PROMPT_END_TOKENS = 256
# Where one of these is a special token, text without it runs together.
_SEPARATOR = re.compile(
    r"</?think>|\[/?THINK\]|\[ARGS\]|<\|channel\|?>|<channel\|>|<\|message\|>|<\|tool_call>"
    r"|<\|content_(?:text|thinking|invoke_tool_json)\|>|<｜tool▁sep｜>|.*｜DSML｜.*|<arg_key>"
)


@dataclass(frozen=True)
class Reply:
    content: str
    """The answer. The text of a call that has a `problem` stays in it."""
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)


class ReplyReader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        added = chat.tokenizer.added_tokens_decoder
        self._special = {index: token.content for index, token in added.items() if token.special}
        self._separators = {n for n, text in self._special.items() if _SEPARATOR.fullmatch(text)}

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
        parts = self._parts(tokens, tools, prompt, is_partial)
        calls = [call for part in parts for call in part.calls] if tools else []
        thoughts = (part.text.strip() for part in parts if part.kind.endswith("reasoning"))
        content = _joined(part.text if _is_answer(part, bool(tools)) else None for part in parts)
        reasoning = "\n\n".join(filter(None, thoughts))
        return Reply(content.rstrip() if is_partial else content, reasoning or None, calls)

    def tagged(
        self, tokens: Sequence[int], tools: Sequence[Any] | None = None, prompt: Sequence[int] = ()
    ) -> str | None:
        """The turn with <think> and <tool_call> tags in place of its family's special tokens.

        None where it has no such token, and so reads well as `Chat.decode` gives it.
        """
        if self._separators.isdisjoint(tokens):
            return None
        pieces: list[str | None] = []
        for part in self._parts(tokens, tools, prompt):
            if not part.kind.endswith("reasoning"):
                pieces.append(None if part.kind == "header" else part.text)
            elif part.text.strip():
                closing = "\n</think>" * (part.kind == "reasoning")
                pieces += [None, f"<think>\n{part.text.strip()}{closing}", None]
        return _joined(pieces)

    def _parts(
        self,
        tokens: Sequence[int],
        tools: Sequence[Any] | None,
        prompt: Sequence[int],
        is_partial: bool = False,
    ) -> list[Part]:
        """With typed calls, and with no special token in their text."""
        opening = self._left_open(prompt) if len(prompt) else self._usual_opening
        text, schemas = opening + self._spell(tokens), _schemas(tools)
        parts = settled_parts(text, bool(tools)) if is_partial else split_reply(text, schemas)
        seen = self._special.keys() & {*tokens}
        markers = sorted((self._special[n] for n in seen), key=len, reverse=True)
        special = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        cleaned = []
        for part in parts:
            calls = [call.with_types(schemas.get(call.name, {})) for call in part.calls]
            plain = special.sub("", part.text)
            if calls and plain != part.text and not any(call.problem for call in calls):
                plain = "".join(map(_as_hermes, calls))
            cleaned.append(replace(part, text=plain, calls=calls))
        return cleaned

    def _left_open(self, prompt: Sequence[int]) -> str:
        end = self._spell(prompt[-PROMPT_END_TOKENS:])
        opening = left_open(end)
        # Without a template, no marker closes a question that merely mentions a tag.
        return opening if self._chat.has_template or end.rstrip().endswith(opening) else ""

    @cached_property
    def _usual_opening(self) -> str:
        return left_open(self._chat.render_prompt([{"role": "user", "content": "Hello"}]))

    def _spell(self, tokens: Sequence[int]) -> str:
        return str(self._chat.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


@lru_cache(maxsize=4)
def reader_of(chat: Chat) -> ReplyReader:
    """Listing a tokenizer's special tokens takes longer than reading a turn."""
    return ReplyReader(chat)


def _schemas(tools: Sequence[Any] | None) -> dict[str, dict[str, Any]]:
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, dict))
    return {
        str(one.get("name")): one["parameters"] if isinstance(one.get("parameters"), dict) else {}
        for one in functions
        if isinstance(one, dict)
    }


def _is_answer(part: Part, has_tools: bool) -> bool:
    if part.kind == "calls":
        return not has_tools or any(call.problem for call in part.calls)
    return part.kind == "answer"


def _joined(pieces: Iterable[str | None]) -> str:
    """None stands for what was taken out. The white space around it goes with it."""
    runs = [
        None if is_gap else "".join(filter(None, run))
        for is_gap, run in groupby(pieces, lambda piece: piece is None)
    ]
    texts = []
    for index, text in enumerate(runs):
        text = (text or "").lstrip() if index else text or ""
        texts.append(text.rstrip() if index < len(runs) - 1 else text)
    return "\n\n".join(filter(None, texts))


def _as_hermes(call: ToolCall) -> str:
    body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    return f"<tool_call>{body}</tool_call>"

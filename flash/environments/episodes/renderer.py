"""Puts an episode's prompt and replies into tokens, without touching those that were sampled."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from flash.data.call_forms import EXAMPLE, NAME
from flash.data.chat import Chat
from flash.data.prompts import Message, message_text
from flash.data.reply_parts import CALL_OPENING
from flash.environments.episodes.session import EpisodeError
from flash.environments.episodes.template_calls import (
    MARK,
    QUESTION,
    made_up_result,
    made_up_tool,
    write_calls,
)
from flash.errors import InputError, first_line

_ANSWERED = [QUESTION, {"role": "assistant", "content": MARK}]
_RESULT = "Qxresult7"
CLOSING_TOKENS = 3
"""A template may put a space, or the end of a message, before the token that ends a turn."""


def describe_tools(messages: list[Message], tools: list[Any]) -> list[Message]:
    """The prompt for a model whose template has no place for tools."""
    schemas = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = "\n".join([f"You can call these tools, by writing {EXAMPLE}", *schemas])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{"role": "system", "content": f"{message_text(messages[0])}\n\n{text}"}, *messages[1:]]


class TurnRenderer:
    def __init__(self, chat: Chat, end_tokens: list[int]) -> None:
        self._chat, self._end_tokens = chat, end_tokens
        added = chat.tokenizer.added_tokens_decoder.values()
        specials = [token.content for token in added if token.special and token.content[1:]]
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._shows_tools = self._shows(MARK, [QUESTION], [made_up_tool(MARK)])
        self._shows_system = self._shows(MARK, [{"role": "system", "content": MARK}, QUESTION])
        self._written = write_calls(chat, [made_up_result(_RESULT)], 1)
        self._shows_results = (
            _RESULT in self._written.text
            if self._written
            else self._shows(_RESULT, [*_ANSWERED, made_up_result(_RESULT)])
        )

    def check_calls(self) -> list[str]:
        """Returns warnings. A call that is not read would end its episode, as an answer does."""
        if self._written and self._written.end is None:
            written = self._written.text.partition(_RESULT)[0].replace(MARK, "Brest").strip()
            raise InputError(
                "The model's chat template writes tool calls in a form that Flash cannot read: "
                f"{written!r:.300}. Use another model, or set data.chat_template to a template "
                f"that writes {EXAMPLE}."
            )
        if self._written or not self._shows_tools:
            return []
        if CALL_OPENING.search(self.render([QUESTION], [made_up_tool(MARK)])):
            return []
        return [
            "The model's chat template lists tools but writes no calls, so Flash cannot check "
            "that it reads this model's. See that tool_calls is above 0 in the first steps."
        ]

    def prompt(
        self, messages: list[Message], tools: list[Any]
    ) -> tuple[list[Message], list[Any] | None]:
        """The messages and tools to give the template, so that the model sees both."""
        if not tools or self._shows_tools:
            return messages, tools or None
        system, *rest = describe_tools(messages, tools)
        if self._shows_system:
            return [system, *rest], None
        content = rest[0]["content"]
        opening = f"{system['content']}\n\n"
        lead = opening if isinstance(content, str) else [{"type": "text", "text": opening}]
        return [rest[0] | {"content": lead + content}, *rest[1:]], None

    def replies(self, messages: list[Message]) -> list[Message]:
        """The replies as the template gets them. Their text can never open or close a turn."""
        safe = [message | {"content": self._defused(message["content"])} for message in messages]
        if not any(message["role"] == "tool" for message in safe):
            return safe
        if self._shows_results:
            return [_result(m, n) if m["role"] == "tool" else m for n, m in enumerate(safe)]
        texts = (
            f"<tool_response>\n{m['content']}\n</tool_response>"
            if m["role"] == "tool"
            else m["content"]
            for m in safe
        )
        return [{"role": "user", "content": "\n".join(texts)}]

    def between_turns(self, last_token: int, replies: list[Message]) -> list[int]:
        """What the template writes between one sampled turn and the next."""
        tokens = self._tokens(self._after_turn(replies))
        if last_token not in self._end_tokens:
            return tokens
        # The sampled end token stands for the template's, even where the two differ.
        first = tokens[:CLOSING_TOKENS]
        closing = [n for n, token in enumerate(first) if token == last_token] or [
            n for n, token in enumerate(first) if token in self._closings
        ]
        return tokens[closing[0] + 1 :] if closing else tokens

    def render(self, messages: list[Message], tools: list[Any] | None) -> str:
        try:
            return self._chat.render_prompt(messages, tools)
        except Exception as error:  # A template is a program, and may raise anything.
            raise EpisodeError(
                f"The model's chat template refuses the environment's messages: {first_line(error)}"
            ) from None

    def _after_turn(self, replies: list[Message]) -> str:
        """Results follow calls, since some templates close such a turn in another way."""
        if self._written and replies[0]["role"] == "tool":
            written = write_calls(self._chat, replies, None if self._takes_several else 1)
            if written and written.end is not None:
                return written.text[written.end :]
        if text := self.render([*_ANSWERED, *replies], None).partition(MARK)[2]:
            return text
        raise EpisodeError("The model's chat template leaves out earlier turns' text.")

    @cached_property
    def _takes_several(self) -> bool:
        """Llama's and gpt-oss's templates write one call in a turn."""
        written = write_calls(self._chat, [made_up_result(_RESULT, n) for n in range(2)], 2)
        return written is not None and written.text.partition(_RESULT)[0].count(MARK) == 2

    @cached_property
    def _closings(self) -> set[int]:
        """The tokens that only close a turn. GLM's and Gemma 4's end tokens may open the next."""
        closings = set()
        for turns in (_ANSWERED, [QUESTION | {"content": MARK}]):
            with suppress(Exception):  # A template is a program, and may raise anything.
                marker = self._special.search(self._chat.render(turns).partition(MARK)[2])
                closings |= set(self._tokens(marker[0] if marker else ""))
        return closings

    def _tokens(self, text: str) -> list[int]:
        return list(self._chat.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _shows(self, text: str, messages: list[Message], tools: list[Any] | None = None) -> bool:
        try:
            return text in self.render(messages, tools)
        except EpisodeError:
            return False

    def _defused(self, text: str) -> str:
        whole = text.encode(errors="replace").decode()
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", whole)


def _result(message: Message, number: int) -> Message:
    """The model wrote the name, and some templates put it in the turn's header."""
    result = made_up_result("", number) | message
    return result if re.fullmatch(NAME, str(result["name"])) else result | {"name": "tool"}

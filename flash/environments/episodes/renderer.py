"""Puts an episode's prompt and replies into tokens, without touching those that were sampled."""

import json
import re
from typing import Any

from flash.data.chat import Chat
from flash.data.prompts import Message, message_text
from flash.environments.episodes.calls import EXAMPLE
from flash.environments.episodes.session import EpisodeError
from flash.errors import first_line

_MARK = "Qxplain7"
_BEFORE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]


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
        no_arguments = {"type": "object", "properties": {}}
        probe = {"name": _MARK, "description": "", "parameters": no_arguments}
        self._shows_tools = self._shows(_BEFORE[:1], [{"type": "function", "function": probe}])
        self._shows_system = self._shows([{"role": "system", "content": _MARK}, _BEFORE[0]])
        answered = [_BEFORE[0], {"role": "assistant", "content": "Hi"}]
        self._shows_results = self._shows([*answered, _result(_MARK)])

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
            return [_result("") | m if m["role"] == "tool" else m for m in safe]
        texts = (
            f"<tool_response>\n{m['content']}\n</tool_response>"
            if m["role"] == "tool"
            else m["content"]
            for m in safe
        )
        return [{"role": "user", "content": "\n".join(texts)}]

    def between_turns(self, last_token: int, replies: list[Message]) -> list[int]:
        """What the template writes between one sampled turn and the next."""
        text = self.render([*_BEFORE, *replies], None).partition(_MARK)[2]
        if not text:
            raise EpisodeError("The model's chat template leaves out earlier turns' text.")
        tokens = list(self._chat.tokenizer(text, add_special_tokens=False)["input_ids"])
        # Some templates put a space before the token that closes a turn.
        closing = [index for index, token in enumerate(tokens[:2]) if token in self._end_tokens]
        return tokens[closing[0] + 1 :] if closing and last_token in self._end_tokens else tokens

    def render(self, messages: list[Message], tools: list[Any] | None) -> str:
        try:
            return self._chat.render_prompt(messages, tools)
        except Exception as error:  # A template is a program, and may raise anything.
            raise EpisodeError(
                f"The model's chat template refuses the environment's messages: {first_line(error)}"
            ) from None

    def _shows(self, messages: list[Message], tools: list[Any] | None = None) -> bool:
        try:
            return _MARK in self.render(messages, tools)
        except EpisodeError:
            return False

    def _defused(self, text: str) -> str:
        whole = text.encode(errors="replace").decode()
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", whole)


def _result(text: str) -> Message:
    # Mistral's templates insist on an id of nine characters.
    return {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": text}

"""Checks a conversation's tokens against mistral-common's, which its template only imitates."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from flash.data.prompts import Message
from flash.errors import first_line

_KEYS = ("role", "content", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
_ANY_ID = "call00000"


@dataclass(frozen=True)
class TekkenReference:
    file: Path
    reasoning_effort: Any = None

    def difference(
        self, messages: list[Message], tools: list[Any] | None, tokens: list[int]
    ) -> str | None:
        """Why these are not mistral-common's tokens for the conversation, or None if they are."""
        try:
            expected = self._encode(messages, tools)
        except Exception as error:  # It checks a request by assertions, and in other ways.
            return f"mistral-common refuses it ({first_line(error):.200})"
        if tokens == expected:
            return None
        pairs = enumerate(zip(tokens, expected, strict=False))
        at = next((n for n, (a, b) in pairs if a != b), min(len(tokens), len(expected)))
        spell = _load(self.file)[0].tokenizer.id_to_piece
        ours, theirs = ("".join(map(spell, ids[at : at + 16])) for ids in (tokens, expected))
        return f"mistral-common writes {theirs!r} where its chat template writes {ours!r}"

    def _encode(self, messages: list[Message], tools: list[Any] | None) -> list[int]:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest
        from mistral_common.tokens.tokenizers.base import TokenizerVersion

        instruct, normalizer = _load(self.file)
        turns = [{key: turn[key] for key in _KEYS if key in turn} for turn in messages]
        if instruct.tokenizer.version >= TokenizerVersion.v13:
            turns = list(map(_with_ids, turns))
        request = ChatCompletionRequest.from_openai(
            turns,
            [{"function": tool.get("function", tool)} for tool in tools] if tools else None,
            reasoning_effort=self.reasoning_effort,
        )
        # Past its validator, which takes either prompts or whole conversations, but not both.
        return list(
            instruct.encode_instruct(normalizer.from_chat_completion_request(request)).tokens
        )


@cache
def _load(file: Path) -> tuple[Any, Any]:
    from mistral_common.protocol.instruct.normalize import get_normalizer
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    instruct = MistralTokenizer.from_file(file).instruct_tokenizer
    core = instruct.tokenizer
    return instruct, get_normalizer(core.version, core.model_settings_builder)


def _with_ids(turn: Message) -> Message:
    """Later formats show no call's id, yet mistral-common asks for one. Many rows have none."""
    if turn["role"] == "tool":
        return {"tool_call_id": _ANY_ID} | turn
    if calls := turn.get("tool_calls"):
        return turn | {"tool_calls": [{"id": _ANY_ID} | call for call in calls]}
    return turn

"""Puts Mistral's tekken.json in transformers' terms: a fast tokenizer and a chat template."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from flash.data.prompts import Message
from flash.errors import first_line

TEKKEN_FILE = "tekken.json"
GENERATED = "{#- The chat format of mistral-common, for tekken.json. #}"
# To mistral-common, "[INST]" in a message is plain text. So the template writes its first character
# as a Unicode noncharacter, which the tokenizer turns back after it has found the control tokens.
_STAND_INS = {"[": "\ufdd0", "<": "\ufdd1"}
_OWN = "\ufdd2"
"""Inside the template, tells the control tokens that it writes itself from a message's text."""
# What mistral-common does to a request, and its template does not.
_NORMALISE = """
{%- set request = namespace(messages=[], tools=[]) %}
{%- for turn in messages %}
    {%- set body = turn.get('content') %}
    {%- if body and body is not string and body | length == 1 and body[0]['type'] == 'text' %}
        {%- set body = body[0]['text'] %}
    {%- endif %}
    {%- set thought = turn.get('reasoning_content') or turn.get('reasoning') %}
    {%- if turn['role'] == 'assistant' and body is string and not thought %}
        {%- set body = body.rstrip(' ') or body %}
    {%- endif %}
    {%- set request.messages = request.messages + [dict(turn, content=body)] %}
{%- endfor %}
{%- for tool in tools or [] %}
    {%- set given = tool.get('function', tool) %}
    {%- set request.tools = request.tools + [{'type': 'function', 'function': {
        'name': given['name'],
        'description': given.get('description') or '',
        'parameters': given.get('parameters') or {}}}] %}
{%- endfor %}
{%- set messages = request.messages %}
{%- set tools = request.tools %}
"""
_DISGUISE = """
{%- set written = namespace(text=conversation) %}
{%- for name, disguised in PAIRS %}
    {%- set written.text = written.text.replace(name, disguised) %}
{%- endfor %}
{{- written.text }}"""
_KEYS = ("role", "content", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
_ANY_ID = "call00000"


def convert(file: Path) -> Any:
    """AutoTokenizer's own conversion gives wrong ids, and its MistralCommonBackend no offsets."""
    from tokenizers.processors import TemplateProcessing
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(file))
    start = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{start} $A",
        pair=f"{start} $A {start}:1 $B:1",
        special_tokens=[(start, tokenizer.bos_token_id)],
    )
    return tokenizer


def split_like(tokenizer: Any, file: Path) -> None:
    """Several of Mistral's tokenizer.json files split words by another model's pattern."""
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    pattern = Regex(json.loads(file.read_bytes())["config"]["pattern"])
    tokenizer.backend_tokenizer.pre_tokenizer = Sequence(
        [Split(pattern, "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def add_template(tokenizer: Any, file: Path) -> None:
    from mistral_common.integrations.chat_templates.chat_templates import (
        convert_tokenizer_to_chat_template,
    )
    from tokenizers.normalizers import Replace, Sequence

    # The hundreds of unused tokens are numbered, and their common start serves for all.
    added = (re.sub(r"(?<=^<SPECIAL_)\d+>$", "", name) for name in tokenizer.get_added_vocab())
    names = sorted({name for name in added if name[0] in _STAND_INS})
    template = convert_tokenizer_to_chat_template(file, use_special_token_variables=False)
    for name in names:
        template = template.replace(name, name[0] + _OWN + name[1:])
    pairs = [*((name, _STAND_INS[name[0]] + name[1:]) for name in names), (_OWN, "")]
    tokenizer.chat_template = (
        f"{GENERATED}{_NORMALISE}{{%- set conversation %}}\n{template}{{%- endset %}}"
        + _DISGUISE.replace("PAIRS", json.dumps(pairs))
    )
    tokenizer.backend_tokenizer.normalizer = Sequence(
        [Replace(stand_in, character) for character, stand_in in _STAND_INS.items()]
    )


@dataclass(frozen=True)
class TekkenReference:
    """Checks tokens against mistral-common's, which its template only imitates."""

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

"""Learns how a chat template opens and closes an assistant turn, by rendering made-up ones."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from flash.data.chat import Chat
from flash.data.prompts import Message

_TEXTS = ("Qxfirst", "Axfirst", "Qxsecond", "Axsecond")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "fxcall", "arguments": {}}}


@dataclass(frozen=True)
class Markers:
    opening: str
    """What stands before every assistant turn: '<|im_start|>assistant\\n'."""
    prefill: str
    """What a prompt holds beyond that, and the model so never writes: an empty thought, say."""
    closings: tuple[str, ...]
    """What can end an assistant turn. Empty if the template writes nothing there."""


def learn_markers(chat: Chat) -> Markers:
    turns: list[Message] = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant") * 2, _TEXTS, strict=True)
    ]
    _, earlier_lead, earlier_tail, last_lead, last_tail = _around_texts(chat, turns)
    closed = chat.render(turns[:1]).rpartition(_TEXTS[0])[2]
    prompted = chat.render_prompt(turns[:1]).rpartition(_TEXTS[0])[2]
    lead = prompted[: shared_length(prompted, earlier_lead, last_lead)]
    # The user turn's own closing is left out, since a tool's reply may close otherwise.
    opening = lead[shared_length(closed, lead) :]

    special = sorted(filter(str.strip, chat.tokenizer.get_added_vocab()), key=len, reverse=True)
    tokens = re.compile("|".join(map(re.escape, special)) or "(?!)")
    closings = []
    if found := tokens.search(last_tail):
        closings = [found[0], *tokens.findall(earlier_tail)[:1]]
        with suppress(Exception):  # Not every template takes tool calls.
            calling: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
            closings += tokens.findall(chat.render([turns[0], calling]).partition("fxcall")[2])[-1:]
    elif last_tail.strip():
        closings = [last_tail.strip()]
    return Markers(
        opening if opening.strip() else lead,
        prompted[len(lead) :],
        tuple(dict.fromkeys(closings)),
    )


def closing_tokens(chat: Chat) -> list[int]:
    """The tokens with which the template ends an assistant turn, and which SFT so teaches."""
    try:
        closings = learn_markers(chat).closings if chat.has_template else ()
    except Exception:  # A template may refuse the made-up turns, in any way.
        return []
    added = chat.tokenizer.get_added_vocab()
    return [added[closing] for closing in closings if closing in added]


def shared_length(*sequences: Sequence[object]) -> int:
    """How far they agree from their start."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((n for n, items in columns if len(set(items)) > 1), min(map(len, sequences)))


def _around_texts(chat: Chat, turns: list[Message]) -> list[str]:
    """What the template writes before, between and after the turns' texts."""
    pieces = re.split("|".join(_TEXTS), chat.render(turns))
    if len(pieces) != len(turns) + 1:
        raise ValueError("it does not write each turn once")
    return pieces

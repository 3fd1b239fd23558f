"""Finds the assistant's turns in a conversation's rendering, without editing the template."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flash.data.chat import Chat
from flash.data.prompts import Message, is_trained

Span = tuple[int, int]
"""A half-open range, of characters or of tokens."""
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


class MaskError(Exception):
    """Why a conversation's assistant turns cannot be told from the rest."""


class TurnFinder:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.markers = markers = learn_markers(chat)
        self._closing = _any_of(markers.closings)
        cores = filter(None, (marker.strip() for marker in (markers.opening, *markers.closings)))
        self._any_marker = _any_of(cores)

    def render(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, list[Span]]:
        """The whole rendering, and the characters of each trained turn, its closing included."""
        text = self._chat.render(messages, tools)
        numbers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        # Text that imitates a marker is disguised, letter for letter, in a twin to search in.
        disguised = self._disguised(messages), self._disguised(tools)
        twin = text if disguised == (messages, tools) else self._chat.render(*disguised)
        if len(twin) != len(text):
            raise MaskError("its text imitates the markers that the chat template puts on turns")
        spans = self._between_markers(twin)
        if len(spans) != len(numbers):
            spans = [self._after_prompt(twin, *disguised, number) for number in numbers]
        trained = []
        for number, (start, end) in zip(numbers, spans, strict=True):
            if is_trained(messages[number]):
                _check_calls(messages[number], text[start:end])
                trained.append((start, end))
        return text, trained

    def _between_markers(self, text: str) -> list[Span]:
        """One pass, which holds even where the template rewrites earlier turns."""
        opening, prefill = self.markers.opening, self.markers.prefill
        spans: list[Span] = []
        position = 0
        while opening.strip() and (position := text.find(opening, position)) >= 0:
            position += len(opening)
            closing = self._closing.search(text, position)
            if closing is None or (spans and position < spans[-1][1]):
                return []
            spans.append(
                (position + len(prefill) * text.startswith(prefill, position), closing.end())
            )
        return spans

    def _after_prompt(
        self, text: str, messages: list[Message], tools: list[Any] | None, number: int
    ) -> Span:
        """For turns that have no opening, or several: renders the conversation up to each."""
        prompt = self._chat.render_prompt(messages[:number], tools) if number else ""
        if not text.startswith(prompt):
            prompt = prompt.removesuffix(self.markers.prefill)
        if not number or not text.startswith(prompt):
            raise MaskError(
                f"the model's chat template gives no sign of where turn {number + 1} starts"
            )
        so_far = self._chat.render(messages[: number + 1], tools).rstrip()
        shared = shared_length(so_far, text)
        for closing in self._closing.finditer(text, len(prompt)):
            # A turn may close several times, as after a thought. Its last closing counts.
            if closing.end() >= shared or not self._closing.search(so_far, closing.end(), shared):
                return len(prompt), closing.end()
        return len(prompt), shared

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._any_marker.sub(_misspelt, value)
        if isinstance(value, list):
            return [self._disguised(item) for item in value]
        if isinstance(value, dict):
            return {
                self._disguised(key): item if key == "role" else self._disguised(item)
                for key, item in value.items()
            }
        return value


def learn_markers(chat: Chat) -> Markers:
    """How the template opens and closes an assistant turn, from rendering made-up ones."""
    turns: list[Message] = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant") * 2, _TEXTS, strict=True)
    ]
    around_texts = re.split("|".join(_TEXTS), chat.render(turns))
    if len(around_texts) != len(turns) + 1:
        raise ValueError("it does not write each turn once")
    _, earlier_lead, earlier_tail, last_lead, last_tail = around_texts
    closed = chat.render(turns[:1]).rpartition(_TEXTS[0])[2]
    prompted = chat.render_prompt(turns[:1]).rpartition(_TEXTS[0])[2]
    lead = prompted[: shared_length(prompted, earlier_lead, last_lead)]
    # The user turn's own closing is left out, since a tool's reply may close otherwise.
    opening = lead[shared_length(closed, lead) :]

    special = sorted(filter(str.strip, chat.tokenizer.get_added_vocab()), key=len, reverse=True)
    tokens = _any_of(special)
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


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _misspelt(marker: re.Match[str]) -> str:
    """Changes only what trimming and JSON quoting leave alone, so the length holds."""
    changed = re.sub("[A-Za-z]", lambda letter: "y" if letter[0] == "x" else "x", marker[0])
    return changed if changed != marker[0] else re.sub(r'[^\s"\\]', "x", changed)


def _check_calls(message: Message, written: str) -> None:
    for call in message.get("tool_calls", ()):
        if call["function"]["name"] not in written:
            raise MaskError(
                f"the model's chat template leaves out the call to '{call['function']['name']}'"
            )

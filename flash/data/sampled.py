"""What a model must write after a prompt, for that to be a given assistant turn."""

import re
from typing import Any

from flash.data.dialect import Dialect, Thought
from flash.data.prompts import Message, message_text
from flash.data.reasoning import CLOSE, OPEN

_REST = "Pxrest"


def continuation(dialect: Dialect, prompt: str, turn: Message, tools: list[Any] | None) -> str:
    """For where the template's own rendering of the turn does not go on from the prompt.

    A prompt may open the reasoning, or close it, and a template may leave reasoning out even of
    the last turn. The text runs on past the turn's end, as far as the template writes.
    """
    reasoning, bare = dialect.split(turn)
    form, answer = dialect.thought, dialect.written(bare, tools)
    if form is None:
        return answer
    rest = without_empty_thought(form, answer)
    if _ends_in(prompt, form.opening):
        return reasoning + form.closing + rest
    if closes_reasoning(form, prompt):
        # The template's own space after the reasoning, unless the prompt has it.
        space = form.closing[len(form.closing.rstrip()) :] if form.field else ""
        return space * (prompt == prompt.rstrip()) + rest
    if not reasoning:
        return answer
    if form.field and reasoning.strip() in (own := dialect.written(turn, tools)):
        return own
    return form.opening + reasoning + form.closing + rest


def begun(dialect: Dialect, prompt: str, prefill: Message, tools: list[Any] | None) -> str:
    """What follows a prompt, up to the end of a turn's given beginning."""
    text = message_text(prefill) + _REST
    if dialect.thought and text.lstrip().startswith(OPEN) and CLOSE not in text:
        text += CLOSE
    turn = {key: value for key, value in prefill.items() if key != "prefix"} | {"content": text}
    before, found, _ = continuation(dialect, prompt, turn, tools).partition(_REST)
    if not found:
        raise ValueError("it has no place there for the beginning of the assistant's turn")
    return before


def closes_reasoning(form: Thought, prompt: str) -> bool:
    """Whether the prompt leaves the model no room to reason, as when thinking is switched off."""
    return _ends_in(prompt, form.closing)


def without_empty_thought(form: Thought, text: str) -> str:
    opening, closing = re.escape(form.opening.strip()), re.escape(form.closing.strip())
    return re.sub(rf"\A\s*(?:{opening})?\s*{closing}\s*", "", text) if closing else text


def _ends_in(prompt: str, marker: str) -> bool:
    return bool(marker.strip()) and prompt.rstrip().endswith(marker.strip())

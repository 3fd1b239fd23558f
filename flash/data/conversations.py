"""Turns rows into conversations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path
from typing import Any, TypeVar

from flash.config.schema import DataConfig
from flash.data import turns
from flash.data.cells import as_text, is_empty, unpacked
from flash.data.columns import with_mapped, with_plain_names
from flash.data.formats import CONVERSATION_COLUMNS, Format, recognise
from flash.data.image_sources import IMAGE_COLUMNS, listed, looks_like_images
from flash.data.prompts import Message, as_parts, shows_images, without_answer
from flash.data.rows import Row, batches
from flash.data.turns import BrokenValue, holds_turns, is_assistants, read_turns, spells_turns
from flash.errors import InputError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Conversation:
    row: Row
    format: Format
    messages: list[Message]
    """With the answers for SFT, and without the closing one otherwise."""
    tools: list[Any] | None
    images: Sequence[Any] = ()
    """As the row gives them, one for each image part of the messages."""
    folder: Path | None = None
    """Where their paths start."""

    @property
    def size(self) -> int:
        return self.row.size


def read_conversations(
    rows: Iterator[Row], config: DataConfig, with_answers: bool, folder: Path | None = None
) -> Iterator[Conversation]:
    """The rows are those of one file, which has one format."""
    groups = batches(map(with_plain_names, rows))
    if first := next(groups, None):
        found = recognise(first, config, with_answers)
        for row in chain(first, chain.from_iterable(groups)):
            yield _conversation(
                with_mapped(row, found.mapping), found, config, with_answers, folder
            )


def _conversation(
    row: Row, found: Format, config: DataConfig, with_answers: bool, folder: Path | None
) -> Conversation:
    def read(column: str, reader: Callable[[Any], _T]) -> _T:
        try:
            return reader(row.values.get(column))
        except BrokenValue as error:
            name = found.mapping.get(column, column)
            raise InputError(f"{row.place}: '{name}' {error}. Mend or remove the row.") from None

    extra = as_text(row.values.get(found.input)) if found.input else ""
    is_whole = found.prompt in CONVERSATION_COLUMNS
    messages = read(found.prompt, lambda value: _prompt(value, extra, is_whole))
    column = [] if config.ignore_image_column else _column_images(row, found, folder)
    if found.is_plain_text and with_answers:
        if column:
            raise InputError(
                f"{row.place}: has an image and plain text, but no prompt to show the image in. "
                "Add a prompt column and set data.columns.completion=text, or set "
                "data.ignore_image_column=true."
            )
        return Conversation(row, found, messages, None)
    if found.name == "Alpaca":
        messages = read("history", _history) + messages
    elif found.completion:
        # Answers inside a prompt are its examples, not what the row teaches.
        messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
    if found.completion:
        messages += read(found.completion, _completion)
    elif not with_answers:
        messages = without_answer(messages)
        if all(message["role"] == "system" for message in messages):
            raise InputError(
                f"{row.place}: '{found.prompt}' has no user turn. Mend or remove the row."
            )
    own = row.values.get("system")
    system = own if isinstance(own, str) and own.strip() else config.system_prompt
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    images: Sequence[Any] = ()
    if column or shows_images(messages):
        messages, images = read(found.prompt, lambda _: turns.place_images(messages, column))
    elif found.images:
        read(found.prompt, lambda _: turns.check_no_marker(messages))
    return Conversation(row, found, messages, read("tools", turns.read_tools), images, folder)


def _column_images(row: Row, found: Format, folder: Path | None) -> list[Any]:
    """A file's first images may come after the rows that its format was recognised from."""
    for name in (found.images, *IMAGE_COLUMNS):
        if name in row.values:
            cell = row.values[name]
            if (name == found.images and listed(cell)) or looks_like_images(cell, folder):
                return listed(cell)
    return []


def _prompt(value: Any, extra: str, is_whole: bool) -> list[Message]:
    if is_empty(value):
        raise BrokenValue("is missing or empty")
    starts_list = isinstance(value, str) and value.lstrip().startswith("[")
    if isinstance(value, list | dict) or spells_turns(value) or (is_whole and starts_list):
        messages = read_turns(unpacked(value))
    else:
        messages = [_turn("user", value)]
    asked = [message for message in messages if message["role"] != "assistant"]
    if not messages or (asked and all(is_empty(message["content"]) for message in asked)):
        raise BrokenValue("has a prompt that is empty")
    if extra.strip():
        last, text = (asked or messages)[-1], f"\n\n{extra}"
        last["content"] += as_parts(text) if isinstance(last["content"], list) else text
    return messages


def _completion(value: Any) -> list[Message]:
    # An answer may itself be JSON with a 'role' or a 'from' in it.
    messages = unpacked(value) if spells_turns(value) else value
    if holds_turns(messages) and is_assistants(messages[0]):
        return read_turns(messages)
    if isinstance(value, dict) and is_assistants(value):
        return read_turns([value])
    return [_turn("assistant", value)]


def _turn(role: str, value: Any) -> Message:
    if isinstance(value, bytes):
        raise BrokenValue("holds bytes, not text")
    return {"role": role, "content": as_text(value)}


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as [question, answer] pairs."""
    pairs = unpacked(value)
    if is_empty(pairs):
        return []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise BrokenValue("should be a list of [question, answer] pairs")
    return list(map(_turn, cycle(("user", "assistant")), chain.from_iterable(pairs)))

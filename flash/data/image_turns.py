"""Gives each of a row's images its place in the conversation."""

from typing import Any

from flash.data.image_sources import held
from flash.data.prompts import Message, as_parts
from flash.data.turns import BrokenValue
from flash.errors import count

MARKER = "<image>"


def place_images(messages: list[Message], column: list[Any]) -> tuple[list[Message], list[Any]]:
    """The messages, with a bare image part for each image, and the images in that order.

    The column's images go where parts with no image or markers call for one, or else come first.
    """
    messages = [_with_markers_as_parts(message, bool(column)) for message in messages]
    parts = [part for message in messages for part in _parts(message) if part["type"] == "image"]
    waiting = [part for part in parts if part.get("image") is None]
    if column and not parts:
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            raise BrokenValue("has no user turn to show its image in")
        parts = waiting = [{"type": "image"} for _ in column]
        first["content"] = [*waiting, *as_parts(first["content"])]
    if len(waiting) != len(column):
        raise BrokenValue(_mismatch(len(waiting), len(column)))
    for part, image in zip(waiting, column, strict=True):
        part["image"] = held(image)
    return messages, [part.pop("image") for part in parts]


def check_no_marker(messages: list[Message]) -> None:
    """Among rows with images, a marker with none behind it means that the image was lost."""
    asked = (message["content"] for message in messages if message["role"] == "user")
    if markers := sum(text.count(MARKER) for text in asked):
        raise BrokenValue(_mismatch(markers, 0))


def _mismatch(places: int, images: int) -> str:
    return f"calls for {count(places, 'image')} from the row's image column, which has {images}"


def _parts(message: Message) -> list[dict[str, Any]]:
    return message["content"] if isinstance(message["content"], list) else []


def _with_markers_as_parts(message: Message, has_column: bool) -> Message:
    if message["role"] != "user" or not has_column:
        return message
    parts = []
    for part in as_parts(message["content"]):
        if part["type"] != "text":
            parts.append(part)
            continue
        for number, text in enumerate(part["text"].split(MARKER)):
            parts += [{"type": "image"}] * bool(number) + as_parts(text) * bool(text)
    has_image = any(part["type"] == "image" for part in parts)
    return message | {"content": parts} if has_image else message

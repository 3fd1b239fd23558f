"""Reads the marks with which other trainers' formats keep a turn or a row out of the loss."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flash.data.cells import unpacked

# Each is true or 1 for a turn that is trained. docs/data.md says whose they are.
_WEIGHTS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
_SPANS = ("train_detail", "train_details", "training_detail", "training_details")
_MARKS = frozenset((*_WEIGHTS, *_SPANS, "masked", "mask"))
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
LABEL_COLUMNS = ("label", "kto_tag")

_UNCLEAR = (
    "Left a turn untrained in {rows}, since its training flag could mean either (first: {first}). "
    "Give the turn 'weight': 1 or 0 in place of that flag."
)
_PARTLY = (
    "Left a turn untrained in {rows}, since only part of it is marked to be trained (first: "
    "{first}). Flash trains whole turns: remove the marks, or split the turn."
)
_WEIGHTED = (
    "Trained a turn at full weight in {rows}, though its own weight is neither 0 nor 1 (first: "
    "{first}). Flash weighs all trained tokens alike: repeat the rows that should count more."
)
_NOT_ASSISTANTS = (
    "A turn that is not the assistant's is marked to be trained in {rows} (first: {first}). "
    "Flash trains the assistant's turns alone."
)


def as_number(value: Any) -> float | None:
    """A flag as JSON, a CSV file or a spreadsheet gives it."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(_WORDS.get(str(value).strip().lower(), value))
    return None


def read_flags(turn: dict[str, Any], role: str, notes: set[str]) -> dict[str, Any]:
    """`weight: 0`, the one flag that the rest of Flash knows, for a turn that is not trained."""
    content = turn.get("content", turn.get("value"))
    pieces = content if isinstance(content, list) and role != "tool" else []
    if not pieces and _MARKS.isdisjoint(turn):
        return {}
    whole = list(_weights(turn))
    for spans in (unpacked(turn.get(name)) for name in _SPANS):
        pieces = pieces + spans if isinstance(spans, list) else pieces
    by_piece = [list(_weights(piece)) if isinstance(piece, dict) else [] for piece in pieces]
    weights = [*whole, *(weight for own in by_piece for weight in own)]
    if role != "assistant":
        notes.update([_NOT_ASSISTANTS] * any(weights))
        return {}
    if 0 in weights:
        notes.update([_PARTLY] * (0 not in whole and any(0 not in own for own in by_piece)))
    elif None in weights:
        notes.add(_UNCLEAR)
    else:
        notes.update([_WEIGHTED] * any(weight != 1 for weight in weights))
        return {}
    return {"weight": 0}


def _weights(marked: dict[str, Any]) -> Iterator[float | None]:
    """None stands for a mark that cannot be read."""
    for name in (*_WEIGHTS, "masked", "mask"):
        if (value := marked.get(name)) in (None, ""):
            continue
        number = as_number(value)
        # A mask of 1 hides a turn in some programs, and selects it in others.
        if number is None or not number >= 0 or (name == "mask" and not isinstance(value, bool)):
            yield None
        else:
            yield number if name in _WEIGHTS else float(not number)

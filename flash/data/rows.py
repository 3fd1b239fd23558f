"""What every reader yields, and the limit that all of them keep."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from flash.errors import InputError, count

MAX_ROW_SIZE = 16 << 20
"""In characters: about four million tokens."""
ROWS_PER_BATCH = 512
SIZE_PER_BATCH = 1 << 20


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row is, for messages: 'train.jsonl:12'."""
    values: dict[str, Any]
    size: int = 0
    """Roughly, in characters."""


@dataclass
class Tally:
    """The rows to which one thing happened."""

    rows: int = 0
    first: str = ""
    longest: float = 0
    """In tokens. Infinite if some row was too long to count."""

    def add(self, place: str, tokens: float = 0) -> None:
        self.rows += 1
        self.first = self.first or place
        self.longest = max(self.longest, tokens)


@dataclass
class ReadLog:
    """What the readers passed over, or had to assume."""

    empty_rows: int = 0
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, Tally] = field(default_factory=dict)
    has_split_lines: bool = False
    """Whether lines were read apart that quotes would have joined."""

    def note(self, sentence: str, place: str) -> None:
        """Counts a row for a warning, which has `{rows}` and `{first}` to be filled in."""
        self.notes.setdefault(sentence, Tally()).add(place)

    @property
    def counted(self) -> list[str]:
        return [
            sentence.format(rows=count(tally.rows, "row"), first=tally.first)
            for sentence, tally in self.notes.items()
        ]


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


_S = TypeVar("_S", bound=_Sized)


def batches(items: Iterable[_S]) -> Iterator[list[_S]]:
    """Bounded in size too, so that long rows take no more memory than short ones."""
    batch: list[_S] = []
    size = 0
    for item in items:
        batch.append(item)
        size += item.size
        if len(batch) == ROWS_PER_BATCH or size >= SIZE_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def too_large(place: str, advice: str = "Split or remove it.") -> InputError:
    return InputError(
        f"{place}: this row is over the limit of {MAX_ROW_SIZE:,} characters. {advice}"
    )

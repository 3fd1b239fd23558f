"""Cuts two tokenisations of the same bytes wherever both have a boundary."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from flash.teachers.token_bytes import TokenBytes, continuation_encoder

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Span:
    """Positions of the student's tokens and of the teacher's that spell the same bytes."""

    student: range
    teacher: range


@dataclass(frozen=True)
class Reading:
    """Some bytes in the teacher's tokens."""

    tokens: list[int]
    cuts: dict[int, int]
    """For each byte offset at which a token starts or ends, how many tokens come before it."""


class Aligner:
    def __init__(self, teacher_tokenizer: Any, teacher_spelling: TokenBytes) -> None:
        self._encoder = continuation_encoder(teacher_tokenizer)
        self._spelling = teacher_spelling

    def align(self, pieces: list[bytes | None]) -> tuple[list[int], list[Span]]:
        """The teacher's tokens for the student's pieces, and the spans on which the two agree."""
        reading = self._read(b"".join(piece or b"" for piece in pieces))
        spans = []
        for span in _between_shared_cuts(pieces, reading.cuts):
            said = _joined(pieces[span.student.start : span.student.stop])
            heard = _joined([self._spelling.of(reading.tokens[at]) for at in span.teacher])
            # They differ where the bytes were not UTF-8, or the teacher normalised or lacks them.
            if said is not None and said == heard:
                spans.append(span)
        return reading.tokens, spans

    def _read(self, raw: bytes) -> Reading:
        # One character for each invalid byte keeps the way back from characters to bytes.
        text = raw.decode(errors="surrogateescape")
        encoded = self._encoder.encode(_ESCAPED_BYTE.sub("\ufffd", text), add_special_tokens=False)
        tokens: list[int] = encoded.ids
        pieces = [self._spelling.of(token) for token in tokens]
        if _joined(pieces) == raw:
            return Reading(tokens, _cuts(pieces, 0, 0))
        widths = (len(character.encode(errors="surrogateescape")) for character in text)
        byte_at = [0, *accumulate(widths)]
        cuts = {0: 0}
        for first, last, characters in _clusters(encoded.offsets):
            start, end = byte_at[characters.start], byte_at[characters.stop]
            if _joined(pieces[first:last]) == raw[start:end]:
                cuts |= _cuts(pieces[first:last], start, first)
            else:
                cuts |= {start: first, end: last}
        return Reading(tokens, cuts)


def _clusters(offsets: list[tuple[int, int]]) -> Iterator[tuple[int, int, range]]:
    """Runs of tokens that share characters, since offsets cannot point inside a character."""
    first = 0
    while first < len(offsets):
        start, end = offsets[first]
        last = first + 1
        while last < len(offsets) and (offsets[last][0] < end or start == end):
            end = max(end, offsets[last][1])
            last += 1
        yield first, last, range(start, end)
        first = last


def _cuts(pieces: list[bytes | None], offset: int, tokens_before: int) -> dict[int, int]:
    offsets = accumulate((len(piece or b"") for piece in pieces), initial=offset)
    return {at: count for count, at in enumerate(offsets, tokens_before)}


def _between_shared_cuts(pieces: list[bytes | None], cuts: dict[int, int]) -> Iterator[Span]:
    first = start = end = 0
    for position, piece in enumerate(pieces):
        end += len(piece or b"")
        if piece is None and position == first:
            first += 1
        elif end > start and end in cuts:
            yield Span(range(first, position + 1), range(cuts[start], cuts[end]))
            first, start = position + 1, end


def _joined(pieces: list[bytes | None]) -> bytes | None:
    return None if None in pieces else b"".join(filter(None, pieces))

"""Tokenises laid-out conversations, and turns their trained characters into trained tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from flash.data.dialect import shared_length
from flash.data.masks import Layout, Span

Tokenize = Callable[[list[str]], Any]
Masked = tuple[list[int], list[Span]]


def masked(layouts: list[Layout], tokenize: Tokenize, tokenizer: Any) -> Iterator[Masked]:
    if not layouts:
        return
    encodings = tokenize([layout.text for layout in layouts])
    for number, layout in enumerate(layouts):
        text, tokens = layout.text, encodings["input_ids"][number]
        if not encodings.encodings:
            yield tokens, [_by_prefixes(text, tokens, span, tokenize) for span in layout.spans]
            continue
        offsets = encodings.encodings[number].offsets
        trained = [_overlapping(offsets, span) for span in layout.spans]
        # How a run of whitespace is split may depend on what follows it.
        cuts = [
            start
            for (start, _), (first, _) in zip(layout.spans, trained, strict=True)
            if start in layout.seams and first < len(tokens)
            if offsets[first][0] < start or text[start - 2 : start].isspace()
        ]
        if cuts:
            apart = _cut_at(cuts, layout, tokenize)
            # SentencePiece's tokenizers add a space at each cut.
            if tokenizer.decode(apart[0]) == tokenizer.decode(tokens):
                tokens, trained = apart
        yield tokens, trained


def _cut_at(cuts: list[int], layout: Layout, tokenize: Tokenize) -> Masked:
    """A prompt is tokenised alone when sampling, so no token may run on from it into a turn."""
    edges = [0, *cuts, len(layout.text)]
    pieces = tokenize([layout.text[start:end] for start, end in pairwise(edges)])
    offsets = [
        (edge + start, edge + end)
        for edge, piece in zip(edges, pieces.encodings, strict=False)
        for start, end in piece.offsets
    ]
    tokens = [token for piece in pieces["input_ids"] for token in piece]
    return tokens, [_overlapping(offsets, span) for span in layout.spans]


def _overlapping(offsets: list[Span], span: Span) -> Span:
    """A token that straddles the edge of a turn counts as the turn's."""
    first = bisect_right(offsets, span[0], key=lambda offset: offset[1])
    return first, bisect_left(offsets, span[1], key=lambda offset: offset[0])


def _by_prefixes(text: str, tokens: list[int], span: Span, tokenize: Tokenize) -> Span:
    """For tokenizers written in Python, which give no offsets."""
    before, through = tokenize([text[: span[0]], text[: span[1]]])["input_ids"]
    return shared_length(before, tokens), min(len(through), len(tokens))

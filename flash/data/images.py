"""An example's images, and their places among its tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flash.data.image_files import BrokenImage, decode, read_file
from flash.data.processor import Processor
from flash.errors import RunError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


@dataclass(frozen=True)
class Expansion:
    """What the processor makes of the one placeholder that a template writes for an image."""

    tokens: tuple[int, ...]
    placeholder: int
    grid: tuple[int, ...] | None = None
    """Frames, rows and columns, for a model whose positions have those three axes."""

    @property
    def slots(self) -> int:
        """How many of the tokens the vision tower fills. The others frame them."""
        return self.tokens.count(self.placeholder)


@dataclass(frozen=True)
class Image:
    """It holds no pixels, so it is cheap to send. Two are equal if the model sees the same."""

    digest: str
    processor: Processor
    expansion: Expansion = field(compare=False, repr=False)
    path: Path = field(compare=False)
    place: str = field(compare=False)

    def open(self) -> "Picture":
        try:
            content = read_file(self.path)
        except BrokenImage:
            content = b""
        if digest_of(content) != self.digest:
            raise RunError(
                f"{self.place}: its image, {self.path}, has changed or gone since the run "
                "started. Put it back, and run 'flash runs resume'.",
                "bad_config",
            )
        return decode(content)

    def process(self) -> dict[str, Any]:
        return self.processor.process(self.open())


def digest_of(content: bytes) -> str:
    return blake2b(content, digest_size=16).hexdigest()


def open_images(images: Iterable[Image]) -> list["Picture"]:
    """As a reward gets them: upright RGB pictures, at their own size."""
    return [image.open() for image in images]


def expand(tokens: Sequence[int], images: Sequence[Image]) -> list[int]:
    """A rendering's tokens, with each image's placeholder replaced by its expansion."""
    expanded: list[int] = []
    start = 0
    for image in images:
        place = tokens.index(image.expansion.placeholder, start)
        expanded += [*tokens[start:place], *image.expansion.tokens]
        start = place + 1
    return [*expanded, *tokens[start:]]


def image_spans(tokens: Sequence[int], images: Sequence[Image]) -> list[tuple[int, int]]:
    """Where each expansion lies. Any later placeholder was sampled, and is a token like others."""
    spans, end = [], 0
    for image in images:
        own, placeholder = image.expansion.tokens, image.expansion.placeholder
        first = next((n for n in range(end, len(tokens)) if tokens[n] == placeholder), -1)
        start = first - own.index(placeholder)
        if start < end or tuple(tokens[start : start + len(own)]) != own:
            raise RunError(
                f"{image.place}: its prompt no longer holds its image's tokens. An environment "
                "must keep the prompt's images, and add no image token before them.",
                "user_code",
            )
        end = start + len(own)
        spans.append((start, end))
    return spans

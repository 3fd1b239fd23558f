"""Tokenised examples in a scratch file, so that memory does not grow with the data."""

import pickle
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flash.data.prompts import Message


@dataclass(frozen=True)
class Example:
    place: str
    row: dict[str, Any]
    messages: list[Message]
    tokens: list[int]


@dataclass(frozen=True)
class ExampleStore:
    """Pickled, since rows hold any value. The file is private to one run and never outlives it."""

    path: Path
    offsets: "array[int]"

    @classmethod
    def write(cls, path: Path, examples: Iterable[Example]) -> "ExampleStore":
        offsets = array("q")
        with path.open("wb") as file:
            for example in examples:
                offsets.append(file.tell())
                pickle.dump(example, file)
        return cls(path, offsets)

    def __len__(self) -> int:
        return len(self.offsets)

    def take(self, indices: Iterable[int]) -> list[Example]:
        examples = []
        with self.path.open("rb") as file:
            for index in indices:
                file.seek(self.offsets[index])
                examples.append(pickle.load(file))
        return examples

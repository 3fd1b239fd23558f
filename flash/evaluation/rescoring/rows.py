"""Finds the row that each stored group was sampled for, as the reward got it. Needs no tokenizer.

A sample names its row by a checksum. Those of earlier releases have only its place, and are checked
against the run's checksum of all its rows.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from os.path import commonprefix
from pathlib import Path

from flash.data.conversations import Conversation
from flash.data.image_encoder import without_inline
from flash.data.image_files import BrokenImage, read_file
from flash.data.image_sources import resolve
from flash.data.images import Expansion, Image, digest_of
from flash.data.measures import Measures, row_checksum
from flash.data.prepare import source_conversations
from flash.data.processor import Processor
from flash.data.prompts import message_text, without_answer
from flash.data.rows import ReadLog
from flash.data.store import Example, ExampleStore
from flash.errors import InputError
from flash.evaluation.rescoring.request import Request
from flash.redact import MARK
from flash.runs.jsonl import Record
from flash.runs.setup import read_object, read_plan


@dataclass(frozen=True)
class _Wanted:
    key: str
    """data.train or data.eval."""
    place: str
    checksum: str | None

    @property
    def label(self) -> str:
        return self.checksum or _number(self.place)


class StoredRows:
    def __init__(self, request: Request, samples: Iterable[Record], scratch: Path) -> None:
        self._request, self._scratch = request, scratch
        self._stores: dict[str, ExampleStore] = {}
        self._found: dict[_Wanted, int] = {}
        self.measures = Measures("")
        self._unproven: list[str] = []
        wanted = dict.fromkeys(map(self._wanted, samples))
        for key in dict.fromkeys(one.key for one in wanted):
            own = [one for one in wanted if one.key == key]
            self._stores[key] = ExampleStore.write(scratch / key, self._choose(key, own))

    @property
    def warnings(self) -> list[str]:
        return [
            f"This run stored too little to prove that {key} is unchanged. Its prompts are "
            "compared, but its other columns are taken as they are now."
            for key in self._unproven
        ]

    def example(self, sample: Record) -> Example:
        wanted = self._wanted(sample)
        (example,) = self._stores[wanted.key].take([self._found[wanted]])
        *earlier, last = asked = without_answer(example.messages) or example.messages
        if wanted.checksum is None:  # Those releases gave the model no prefill.
            example = replace(example, messages=asked)
        prompt, expected, is_episode = sample["prompt"], message_text(last), "turns" in sample
        # In an episode, a description of the tools may come before it.
        is_same = prompt.endswith(expected) if is_episode else prompt == expected
        if is_same or MARK in prompt or not sample["tokens"]:
            return example
        if not is_episode and wanted.key not in self._unproven and isinstance(last["content"], str):
            # The row is the same, but the run's release made another prompt of it.
            prefill = example.messages[len(asked) :]
            return replace(example, messages=[*earlier, last | {"content": prompt}, *prefill])
        cause = "an Environment's start() wrote that prompt, or " * is_episode
        raise InputError(
            f"{sample['row']}: does not give the prompt of step {sample['step']}, {prompt!r:.200}, "
            f"so the reward cannot get the same messages: {cause}{wanted.key} has changed."
        )

    def _wanted(self, sample: Record) -> _Wanted:
        has_own = sample["split"] == "eval" and self._request.config.data.eval
        key = "data.eval" if has_own else "data.train"
        return _Wanted(key, sample["row"], sample.get("row_checksum"))

    def _choose(self, key: str, wanted: list[_Wanted]) -> Iterator[Example]:
        by_label = defaultdict(list)
        for one in wanted:
            by_label[one.label].append(one)
        by_place = any(one.checksum is None for one in wanted)
        whole, chosen = Measures(key), 0
        likeness: dict[_Wanted, int] = {}
        for example, conversation in self._read(key):
            matches = by_label.get(row_checksum(example), [])
            if by_place:
                whole.rows += 1
                whole.add_to_checksums(conversation.row.values, example)
                matches = matches + by_label.get(_number(example.place), [])
            for one in matches:
                # The project may have moved, and a pattern's files all have a row of this number.
                alike = len(commonprefix([one.place[::-1], example.place[::-1]]))  # noqa: RUF071
                if alike > likeness.get(one, -1):
                    likeness[one], self._found[one] = alike, chosen
            if matches:
                chosen += 1
                self.measures.add(example)
                _write_inline(conversation, example)
                yield example
        if by_place:
            self._check_whole(key, whole)
        if lost := next((one for one in wanted if one not in self._found), None):
            raise self._changed(key, f"it no longer has the row that was {lost.place}")

    def _read(self, key: str) -> Iterator[tuple[Example, Conversation]]:
        config, held_out = self._request.data_config, key == "data.eval"
        rows = source_conversations(config, self._source(key), held_out, False, ReadLog())
        for conversation in islice(rows, config.eval.max_rows if held_out else None):
            images = tuple(self._image(conversation, value) for value in conversation.images)
            values = without_inline(conversation, images) if images else conversation.row.values
            place, messages = conversation.row.place, conversation.messages
            yield Example(place, values, messages, [], [], conversation.tools, images), conversation

    def _image(self, conversation: Conversation, value: object) -> Image:
        """A reward only opens it, which takes no processor."""
        try:
            source = resolve(value, conversation.folder)
            digest = digest_of(read_file(source) if isinstance(source, Path) else source)
        except BrokenImage as error:
            raise InputError(f"{conversation.row.place}: its image {error}.") from None
        path = source if isinstance(source, Path) else self._scratch / digest
        return Image(digest, Processor(Path()), Expansion((), 0), path, conversation.row.place)

    def _check_whole(self, key: str, now: Measures) -> None:
        run, config = self._request.run, self._request.config
        planned = read_plan(run).get("data") or {}
        planned = (planned.get("eval") or {}) if key == "data.eval" else planned
        checksum = (read_object(run, "inputs.json").get(key) or {}).get("content")
        # With a share held out, the plan does not count the rows past eval.max_rows.
        if "rows" in planned and (key == "data.eval" or not config.data.eval_fraction):
            rows = planned["rows"] + planned.get("dropped", 0)
            if rows != now.rows:
                raise self._changed(key, f"it had {rows:,} rows, and now has {now.rows:,}")
        if checksum == now.rows_checksum:
            return
        # The checksum leaves out dropped rows, and only the tokenizer knows which those were.
        if checksum is not None and planned.get("dropped") == 0:
            raise self._changed(key, "its rows or their order differ")
        self._unproven.append(key)

    def _source(self, key: str) -> str:
        data = self._request.config.data
        return str(data.eval if key == "data.eval" else data.train)

    def _changed(self, key: str, how: str) -> InputError:
        return InputError(
            f"{key} ({self._source(key)}) has changed since the run read it: {how}. Put the "
            f"earlier data back, or name a copy of it as {key}=FILE."
        )


def _write_inline(conversation: Conversation, example: Example) -> None:
    for value, image in zip(conversation.images, example.images, strict=True):
        if isinstance(content := resolve(value, conversation.folder), bytes):
            image.path.write_bytes(content)


def _number(place: str) -> str:
    return re.split(r"\D", place)[-1]

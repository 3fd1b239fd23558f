"""Tokenises and measures the data before launch, so that no row can fail mid-run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.prompts import find_prompt_column, prompt_messages
from flash.data.rows import Row, read_rows
from flash.data.store import Example, ExampleStore
from flash.errors import InputError, count, first_line

ROWS_PER_BATCH = 512


@dataclass
class Measures:
    """What one pass over a source found."""

    source: str
    prompt_column: str = ""
    rows: int = 0
    dropped: int = 0
    tokens: int = 0
    longest: int = 0
    longest_dropped: int = 0
    first_dropped: str = ""
    first_row: str = ""
    columns: dict[str, str | None] = field(default_factory=dict)
    """Every column, with the first row that lacks it."""

    def add(self, example: Example) -> None:
        self.first_row = self.first_row or example.place
        for name in example.row:
            self.columns.setdefault(name, self.first_row if self.rows else None)
        for name in self.columns.keys() - example.row.keys():
            self.columns[name] = self.columns[name] or example.place
        self.rows += 1
        self.tokens += len(example.tokens)
        self.longest = max(self.longest, len(example.tokens))

    def drop(self, example: Example) -> None:
        self.dropped += 1
        self.first_dropped = self.first_dropped or example.place
        self.longest_dropped = max(self.longest_dropped, len(example.tokens))

    def as_json(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "dropped": self.dropped,
            "prompt_column": self.prompt_column,
            "longest_prompt_tokens": self.longest,
            "mean_prompt_tokens": round(self.tokens / self.rows, 1),
        }


@dataclass(frozen=True)
class Split:
    examples: ExampleStore
    measures: Measures


@dataclass(frozen=True)
class PreparedData:
    train: Split
    eval: Split | None
    warnings: list[str]

    @property
    def splits(self) -> list[Split]:
        return [self.train, self.eval] if self.eval else [self.train]

    def as_json(self) -> dict[str, Any]:
        held_out = self.eval.measures.as_json() if self.eval else None
        return self.train.measures.as_json() | {"eval": held_out}


def prepare_data(config: RunConfig, chat: Chat, scratch: Path) -> PreparedData:
    data = config.data

    def prepare(name: str, source: str, split: str, max_rows: int | None) -> Split:
        measures = Measures(source)
        rows = islice(read_rows(source, data.subset, split), max_rows)
        examples = ExampleStore.write(scratch / name, _examples(rows, config, chat, measures))
        if not measures.rows:
            raise InputError(_dropped(measures, config) or f"{source}: has no rows.")
        return Split(examples, measures)

    train = prepare("train", data.train, data.split, None)
    _check_fills_a_step(train.measures, config)
    held_out = None
    if data.eval is not None:
        held_out = prepare("eval", data.eval, data.eval_split, config.eval.max_rows)
    prepared = PreparedData(train, held_out, [])
    prepared.warnings.extend(filter(None, (_dropped(s.measures, config) for s in prepared.splits)))
    if not chat.has_template:
        prepared.warnings.append("The model has no chat template, so prompts are plain text.")
    return prepared


def _examples(
    rows: Iterator[Row], config: RunConfig, chat: Chat, measures: Measures
) -> Iterable[Example]:
    while batch := list(islice(rows, ROWS_PER_BATCH)):
        column = measures.prompt_column or find_prompt_column(batch[0], config.data.prompt_column)
        measures.prompt_column = column
        conversations = [prompt_messages(row, column, config.data) for row in batch]
        texts = [_render(chat, row, turns) for row, turns in zip(batch, conversations, strict=True)]
        for row, messages, tokens in zip(batch, conversations, chat.encode(texts), strict=True):
            example = Example(row.place, row.values, messages, tokens)
            if len(tokens) > config.rollout.max_prompt_tokens:
                measures.drop(example)
            else:
                measures.add(example)
                yield example


def _render(chat: Chat, row: Row, messages: list[dict[str, Any]]) -> str:
    tools = row.values.get("tools")
    try:
        text = chat.render_prompt(messages, tools if isinstance(tools, list) and tools else None)
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{row.place}: holds half of a Unicode character. Mend or remove the row."
        ) from None
    except Exception as error:  # A template is a program, and can raise anything.
        raise InputError(
            f"{row.place}: the model's chat template refused this conversation: "
            f"{first_line(error)}\n  Check its roles, and data.system_prompt."
        ) from None
    return text


def _dropped(measures: Measures, config: RunConfig) -> str:
    if not measures.dropped:
        return ""
    return (
        f"Dropped {measures.dropped:,} of {count(measures.dropped + measures.rows, 'row')}, whose "
        f"prompts are over {config.rollout.max_prompt_tokens:,} tokens (first: "
        f"{measures.first_dropped}). rollout.max_prompt_tokens={measures.longest_dropped} "
        "keeps them all."
    )


def _check_fills_a_step(measures: Measures, config: RunConfig) -> None:
    needed = config.rollout.prompts_per_step
    if measures.rows < needed:
        raise InputError(
            f"{measures.source}: has {count(measures.rows, 'usable row')}, but one step takes "
            f"{needed}. Add rows, or set rollout.prompts_per_step={measures.rows}. "
            f"{_dropped(measures, config)}".strip()
        )

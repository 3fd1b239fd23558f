"""Recognises which columns hold what, from a file's first rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from flash.config.schema import DataConfig
from flash.data.cells import is_empty, unpacked
from flash.data.columns import check_mapping, has_field, list_fields, plain_name, with_mapped
from flash.data.image_sources import IMAGE_COLUMNS, looks_like_images
from flash.data.rows import Row
from flash.data.turns import holds_turns, is_assistants
from flash.errors import InputError, suggest

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", *CONVERSATION_COLUMNS, "instruction", "question", "input", "problem")
COMPLETION_COLUMNS = ("completion", "response", "output", "answer", "solution", "target")
KNOWN_COLUMNS = (*PROMPT_COLUMNS, *COMPLETION_COLUMNS, "text")
_USUAL_COMPLETION = {
    "prompt": "completion",
    "instruction": "output",
    "question": "answer",
    "input": "output",
    "problem": "solution",
}
_VERL_ANSWER = "reward_model.ground_truth"


@dataclass(frozen=True)
class Format:
    name: str
    prompt: str
    """The column with the prompt, the whole conversation, or the plain text."""
    input: str | None = None
    """The column that is added to the prompt, after a blank line."""
    completion: str | None = None
    mapping: dict[str, str] = field(default_factory=dict)
    """`data.columns`, and what the format itself adds to that."""
    images: str | None = None
    """The column with images, if the first rows have any."""
    unread_images: str | None = None
    """Otherwise, a column that seems to hold images under another name."""

    @property
    def is_plain_text(self) -> bool:
        return self.name == "plain text"

    @property
    def columns(self) -> list[str]:
        names = filter(None, (self.prompt, self.input, self.completion, self.images))
        return [self.mapping.get(name, name) for name in names]


def recognise(rows: list[Row], config: DataConfig, needs_completion: bool) -> Format:
    check_mapping(rows, config.columns)
    mapping = dict(config.columns)
    rows = [with_mapped(row, mapping) for row in rows]
    # A column's first value that is not empty shows what it holds.
    sample = {name: None for row in rows for name in row.values} | {
        name: value
        for row in reversed(rows)
        for name, value in row.values.items()
        if not is_empty(value)
    }
    filled = [name for name, value in sample.items() if value is not None]
    prompt = _prompt_column(rows[0], list(sample), filled, config, needs_completion)
    turns = unpacked(sample[prompt])
    is_whole = prompt in CONVERSATION_COLUMNS or (holds_turns(turns) and is_assistants(turns[-1]))
    completion = _completion_column(rows[0], prompt, filled, mapping, needs_completion, is_whole)
    joined = None
    if "input" in mapping and prompt != "input":
        joined = "input"
    elif prompt == "instruction" and config.prompt_column is None:
        joined = _first(("input", "context"), filled) or "input"

    if has_field(rows[0], _VERL_ANSWER):
        name = "verl"
        mapping |= {key: _VERL_ANSWER for key in ("answer", "ground_truth") if key not in sample}
    elif holds_turns(turns) and not (completion and needs_completion):
        name = "OpenAI messages" if "role" in turns[0] else "ShareGPT"
    elif prompt == "text" and not completion:
        name = "plain text"
    elif prompt == "instruction":
        name = "Alpaca"
    elif prompt == "question":
        name = "question/answer" if completion else "prompts"
    else:
        name = "prompt/completion" if completion else "prompts"

    has_answers = completion or is_whole or name in ("plain text", "OpenAI messages", "ShareGPT")
    if needs_completion and not has_answers:
        raise InputError(
            f"{rows[0].place}: SFT needs an answer to train on, and there is no filled "
            f"{_either(COMPLETION_COLUMNS)} column. {list_fields(rows[0])} "
            "Name the answer's with data.columns.completion=NAME."
        )
    completion = completion if needs_completion else None
    return Format(name, prompt, joined, completion, mapping, *_image_columns(sample, config))


def _image_columns(sample: dict[str, Any], config: DataConfig) -> tuple[str | None, str | None]:
    if config.ignore_image_column:
        return None, None
    likely = [name for name, value in sample.items() if looks_like_images(value)]
    found = _first(IMAGE_COLUMNS, config.columns) or _first(IMAGE_COLUMNS, likely)
    # Most links are to pages, and Flash would fetch none anyway.
    others = (n for n in likely if n not in KNOWN_COLUMNS and "://" not in str(sample[n])[:40])
    return found, None if found else next(others, None)


def _prompt_column(
    row: Row, names: list[str], filled: list[str], config: DataConfig, needs_completion: bool
) -> str:
    if named := config.prompt_column:
        if found := _first((named, plain_name(named)), names):
            return found
        advice = suggest(named, names, list_fields(row))
        raise InputError(f"{row.place}: has no column '{named}'. {advice}")
    # Beside a conversation, `prompt` repeats its first turn: enough to sample from, not to imitate.
    order = [*CONVERSATION_COLUMNS * needs_completion, *PROMPT_COLUMNS, "text"]
    mapped = [name for name in config.columns if name != "input"]
    if found := _first(order, mapped) or _first(order, filled) or _first(order, names):
        return found
    raise InputError(
        f"{row.place}: has no prompt, messages, instruction, question, input or text column. "
        f"{list_fields(row)} Name the prompt's with data.columns.prompt=NAME."
    )


def _completion_column(
    row: Row, prompt: str, filled: list[str], mapping: dict[str, str], needed: bool, is_whole: bool
) -> str | None:
    found = [name for name in COMPLETION_COLUMNS if name in filled and name != prompt]
    if mapped := _first(found, mapping):
        return None if is_whole and mapped != "completion" else mapped
    if is_whole:
        return None
    if usual := _first(("completion", _USUAL_COMPLETION.get(prompt, "")), found):
        return usual
    if needed and len(found) > 1:
        raise InputError(
            f"{row.place}: the answer to train on could be {_either(found)}. "
            f"Choose one, as in data.columns.completion={found[0]}."
        )
    return found[0] if found else None


def _first(wanted: Iterable[str], present: Iterable[str]) -> str | None:
    names = set(present)
    return next((name for name in wanted if name in names), None)


def _either(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}"

"""Tries a reward without a model, on completions that any reward should cope with."""

from dataclasses import dataclass
from typing import Any

from flash.data.cells import as_text, is_empty
from flash.data.prompts import message_text
from flash.data.store import Example
from flash.data.turns import holds_turns
from flash.environments.pool import RewardPool
from flash.environments.reward import Score

REFERENCE_COLUMNS = ("answer", "completion", "output", "response", "solution", "target", "label")


@dataclass(frozen=True)
class Probe:
    example: Example
    label: str
    completion: str
    score: Score


def probe_reward(rewards: RewardPool, examples: list[Example]) -> list[Probe]:
    cases = []
    for example in examples:
        filled = (name for name in REFERENCE_COLUMNS if not is_empty(example.row.get(name)))
        column = next(filled, None)
        if column:
            cases.append((example, f"its '{column}'", _reference(example.row[column])))
        cases += [(example, "off topic", "I am not sure."), (example, "empty", "")]
    scores = rewards.score([(example, completion) for example, _, completion in cases])
    return [Probe(*case, score) for case, score in zip(cases, scores, strict=True)]


def _reference(value: Any) -> str:
    is_turn = holds_turns(value) and isinstance(value[-1], dict)
    return message_text(value[-1]) if is_turn else as_text(value)

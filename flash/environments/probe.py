"""Tries a reward without a model, on completions that any reward should cope with."""

from dataclasses import dataclass

from flash.data.store import Example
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
        column = next((name for name in REFERENCE_COLUMNS if name in example.row), None)
        if column:
            cases.append((example, f"its '{column}'", str(example.row[column])))
        cases += [(example, "off topic", "I am not sure."), (example, "empty", "")]
    scores = rewards.score([(example, completion) for example, _, completion in cases])
    return [Probe(*case, score) for case, score in zip(cases, scores, strict=True)]

"""Stand-ins for arguments that a run did not store, when its completions are scored again.

Most of TRL's functions are given these and never read them, so only a read is refused.
"""

from collections import UserList
from typing import NoReturn

from flash.environments.scores import CannotScore

REFUSALS = {
    "completion_ids": "The reward reads completion_ids, and a run stores no token ids, only how "
    "many a single turn had. Score the text instead.",
    "global_step": "The reward reads trainer_state.global_step, and a run with rollout.run_ahead "
    "does not store the step at which it scored a group. Use --split eval.",
    "max_steps": "The reward reads trainer_state.max_steps, which this run did not store for the "
    "steps before it was last resumed. Choose later ones with --steps.",
}
refused: list[str] = []
"""Kept here, since the reward may catch the exception."""


class UnstoredIds(UserList[int]):
    def __init__(self, length: int | None) -> None:
        self._length = length

    @property
    def data(self) -> list[int]:  # type: ignore[override]
        _refuse("completion_ids")

    def __len__(self) -> int:
        return len(self.data) if self._length is None else self._length


class StoredProgress:
    """A `Progress`, as far as it is known."""

    def __init__(self, **fields: int | None) -> None:
        vars(self).update({name: value for name, value in fields.items() if value is not None})

    def __getattr__(self, name: str) -> int:
        if name in REFUSALS:
            _refuse(name)
        raise AttributeError(f"trainer_state has no '{name}'")


def _refuse(argument: str) -> NoReturn:
    refused.append(REFUSALS[argument])
    raise CannotScore(REFUSALS[argument])

"""Accounts for each completion that a step asks for, exactly once."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from math import isnan
from operator import add
from typing import Generic, TypeVar

from flash.engines.interface import Generated
from flash.errors import RunError

T = TypeVar("T")


@dataclass
class RequestCounts:
    requested: int = 0
    retried: int = 0
    """Requests that were made again, over all rounds."""
    duplicate: int = 0
    missing: int = 0

    def __add__(self, other: "RequestCounts") -> "RequestCounts":
        return RequestCounts(*map(add, astuple(self), astuple(other)))


class Ledger(Generic[T]):
    """A completion's identity is its slot, never its text: equal texts are fair samples.

    `receive` turns a completion into what the caller keeps of it, as early as that is possible.
    """

    def __init__(self, slots: int, receive: Callable[[int, Generated], T]) -> None:
        self.account, self._receive = RequestCounts(slots), receive
        self._settled: dict[int, T] = {}
        self._asked: list[int] = []
        self._announced: dict[int, tuple[Generated, T]] = {}

    def open_round(self) -> list[int]:
        """The slots to ask the sampler for."""
        is_retry = bool(self._asked)
        self._asked = [slot for slot in range(self.account.requested) if slot not in self._settled]
        self.account.retried += is_retry * len(self._asked)
        self._announced = {}
        return self._asked

    def announce(self, index: int, output: Generated) -> None:
        """Takes the sampler's early word of this round's request `index`."""
        if index in self._announced:
            self.account.duplicate += 1
        elif _is_whole(output):
            # A copy, since the sampler may go on using its lists.
            copy = Generated(list(output.tokens), list(output.logprobs))
            self._announced[index] = copy, self._receive(self._asked[index], copy)

    def settle(self, outputs: list[Generated]) -> None:
        """Takes the sampler's answer to this round."""
        if len(outputs) != len(self._asked):
            raise RunError(
                f"The engine gave {len(outputs)} completions for {len(self._asked)} requests, so "
                "they cannot be matched to their prompts."
            )
        check_finite(outputs)
        for index, (slot, output) in enumerate(zip(self._asked, outputs, strict=True)):
            early = self._announced.get(index)
            if early and early[0] == output:
                self._settled[slot] = early[1]
            elif _is_whole(output):
                self.account.duplicate += early is not None
                self._settled[slot] = self._receive(slot, output)

    def close(self) -> list[tuple[int, T]]:
        """What came, by slot."""
        requested = self.account.requested
        if not self._settled:
            raise nothing_came(requested)
        self.account.missing = requested - len(self._settled)
        return sorted(self._settled.items())


def check_finite(outputs: list[Generated]) -> None:
    if any(isnan(sum(output.logprobs)) for output in outputs):
        raise RunError("The model's probabilities are not finite. Lower train.learning_rate.")


def nothing_came(requested: int) -> RunError:
    return RunError(f"The engine gave 0 completions for {requested} requests.", "infrastructure")


def _is_whole(output: Generated) -> bool:
    return 0 < len(output.tokens) == len(output.logprobs)

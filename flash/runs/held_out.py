"""Which evaluation of a run is the best, and how long ago that was."""

from collections.abc import Iterable

from flash.config.algorithms import algorithm_spec
from flash.runs.code_versions import version_of
from flash.runs.jsonl import Record


class HeldOut:
    def __init__(self, algorithm: str, metrics: Iterable[Record] = ()) -> None:
        metric = algorithm_spec(algorithm).metric
        self._name, self._sign = metric.held_out_key, 1 if metric.higher_is_better else -1
        self._scores: dict[int, float] = {}
        self.last_step: int | None = None
        self._version = 1
        for line in metrics:
            self.add(line)

    def use_code(self, version: int) -> None:
        """What other code scored cannot be compared with what this does."""
        if version != self._version:
            self._version, self._scores, self.last_step = version, {}, None

    def add(self, line: Record) -> None:
        self.use_code(version_of(line))
        if self._name in line:
            self.last_step = line["step"]
            if line[self._name] is not None:
                self._scores[line["step"]] = self._sign * line[self._name]

    def best(self, among: Iterable[int] | None = None) -> int | None:
        """The latest of the steps with the best score."""
        steps = self._scores.keys() if among is None else self._scores.keys() & set(among)
        return max(steps, key=lambda step: (self._scores[step], step), default=None)

    @property
    def last_improvement(self) -> int:
        """The step that first reached the best score."""
        return max(self._scores, key=lambda step: (self._scores[step], -step), default=0)

    @property
    def since_best(self) -> int:
        return sum(step > self.last_improvement for step in self._scores)

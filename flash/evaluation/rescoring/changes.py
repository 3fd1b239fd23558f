"""What differs between the stored scores and the new ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import nlargest

from flash.environments.scores import Score
from flash.runs.jsonl import Record

MOST_MOVED = 100
_OF_THE_GROUP = ("step", "split", "attempt", "group", "row")


class _Side:
    """Running sums, since a run may have millions of completions."""

    def __init__(self) -> None:
        self._sums: defaultdict[str | None, float] = defaultdict(float)
        self._counts: Counter[str | None] = Counter()
        self._totals = {"errors": 0, "unscored": 0, "flat_groups": 0}
        self._first_error: str | None = None

    def add(self, scores: Sequence[Score]) -> None:
        self._totals["flat_groups"] += len(scores) > 1 and _is_flat(scores)
        for score in scores:
            self._totals["errors"] += bool(score.error)
            self._totals["unscored"] += score.value is None and not score.error
            self._first_error = self._first_error or score.error
            for name, value in ((None, score.value), *score.parts.items()):
                if value is not None:
                    self._sums[name] += value
                    self._counts[name] += 1

    def as_json(self) -> Record:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        mean = means.pop(None, None)
        return {"mean": mean, "parts": means, **self._totals, "first_error": self._first_error}


class Changes:
    def __init__(self) -> None:
        self._before, self._after = _Side(), _Side()
        self._totals = {"completions": 0, "changed": 0, "changed_parts": 0, "groups": 0}
        self._groups: list[Record] = []
        self._moved: list[Record] = []

    def add(self, samples: Sequence[Record], after: Sequence[Score]) -> None:
        """One group."""
        before = list(map(stored_score, samples))
        self._before.add(before)
        self._after.add(after)
        self._totals["completions"] += len(samples)
        self._totals["groups"] += len(samples) > 1
        place = {key: samples[0].get(key) for key in _OF_THE_GROUP}
        if change := _group_change(before, after):
            rewards = {"before": [s.value for s in before], "after": [s.value for s in after]}
            self._groups.append(place | {"change": change} | rewards)
        for sample, old, new in zip(samples, before, after, strict=True):
            self._totals["changed_parts"] += old.parts != new.parts
            if (old.value, bool(old.error)) != (new.value, bool(new.error)):
                self._totals["changed"] += 1
                texts = {key: sample[key] for key in ("prompt", "completion")}
                self._moved.append(place | texts | {"before": _json(old), "after": _json(new)})
        if len(self._moved) > 2 * MOST_MOVED:
            self._moved = nlargest(MOST_MOVED, self._moved, _distance)

    def as_json(self) -> Record:
        return self._totals | {
            "before": self._before.as_json(),
            "after": self._after.as_json(),
            "changed_groups": self._groups,
            "moved": nlargest(MOST_MOVED, self._moved, _distance),
        }


def stored_score(sample: Record) -> Score:
    return Score(sample["reward"], sample["parts"], sample["error"], sample.get("notes", {}))


def _group_change(before: Sequence[Score], after: Sequence[Score]) -> str | None:
    if _is_flat(after):
        return None if _is_flat(before) else "now flat"
    if _is_flat(before):
        return "no longer flat"
    return None if _ranks(before) == _ranks(after) else "ranked differently"


def _ranks(scores: Sequence[Score]) -> list[int | None]:
    """Equal rewards share a rank."""
    values = sorted({score.value for score in scores if score.value is not None})
    return [None if score.value is None else values.index(score.value) for score in scores]


def _is_flat(scores: Sequence[Score]) -> bool:
    return len({score.value for score in scores} - {None}) < 2


def _json(score: Score) -> Record:
    return {"reward": score.value, "parts": score.parts, "error": score.error, "notes": score.notes}


def _distance(moved: Record) -> float:
    """A completion that gained or lost its score comes after all those whose score moved."""
    old, new = moved["before"]["reward"], moved["after"]["reward"]
    return 0.0 if old is None or new is None else float(abs(new - old))

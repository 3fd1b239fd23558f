"""Generation that runs ahead of training, by a bounded number of steps."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from flash.data.order import rows_for_step
from flash.data.store import Example
from flash.engines.interface import Sampling
from flash.rollouts.episode_collector import EpisodeCollector
from flash.rollouts.scored import Rollout, Rollouts, is_flat
from flash.runs.job import Job
from flash.runs.jsonl import backwards


@dataclass(frozen=True)
class _Flight:
    draw: int
    """The prompt's place in the run's order of rows."""
    due: int
    """The last step that may train on it."""
    group: asyncio.Task[list[Rollout]]


def can_wait(dues: Iterable[int], step: int, per_step: int) -> bool:
    """Whether groups left over from this step can all be trained in time by later ones."""
    return all(place < per_step * (due - step) for place, due in enumerate(sorted(dues)))


class RunAhead:
    """A step takes the oldest groups that have finished. No group is dropped for being slow, which
    would teach the model from quick episodes alone: a step waits when one is about to be due."""

    def __init__(self, job: Job, collector: EpisodeCollector, replace_flat: int) -> None:
        self._job, self._collector, self._replace_flat = job, collector, replace_flat
        self._rollout = job.config.rollout
        self._flights: list[_Flight] = []
        self._draws = _unused_draws(job)

    def take(self, step: int, sampling: Sampling) -> tuple[Rollouts, list[int]]:
        """The step's rollouts, and the draw of each group, the replaced ones last."""
        started = time.perf_counter()
        kept, replaced = self._collector.run(self._gather(step, sampling))
        groups = [
            [replace(rollout, step=step) for rollout in flight.group.result()]
            for flight in kept + replaced
        ]
        seconds = time.perf_counter() - started
        rollouts = self._collector.collect(groups, self._rollout.group_size, seconds)
        rollouts = replace(rollouts, groups=groups[: len(kept)], replaced=groups[len(kept) :])
        return rollouts, [flight.draw for flight in kept + replaced]

    async def _gather(self, step: int, sampling: Sampling) -> tuple[list[_Flight], list[_Flight]]:
        per_step = self._rollout.prompts_per_step
        replaced: list[_Flight] = []
        while True:
            finished = [flight for flight in self._flights if flight.group.done()]
            flat = [flight for flight in finished if is_flat(flight.group.result())]
            replaced += flat[: self._replace_flat - len(replaced)]
            self._flights = _without(self._flights, replaced)
            kept = _without(finished, replaced)[:per_step]
            rest = _without(self._flights, kept)
            if len(kept) == per_step and can_wait((f.due for f in rest), step, per_step):
                self._flights = rest
                return kept, replaced
            running = self._launch(step, sampling)
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

    def _launch(self, step: int, sampling: Sampling) -> list[asyncio.Task[list[Rollout]]]:
        """Keeps one step's worth of groups running, while later steps have room for them."""
        per_step, due = self._rollout.prompts_per_step, step + self._rollout.run_ahead
        capacity = per_step * (min(due, self._job.steps) - step + 1)
        running = [flight.group for flight in self._flights if not flight.group.done()]
        while len(running) < per_step and len(self._flights) < capacity:
            draw = next(self._draws)
            group = self._collector.play_group(self._row(draw), self._rollout.group_size, sampling)
            running.append(asyncio.create_task(group))
            self._flights.append(_Flight(draw, due, running[-1]))
        return running

    def _row(self, draw: int) -> Example:
        store, per_step = self._job.data.train.examples, self._rollout.prompts_per_step
        earlier_steps, place = divmod(draw, per_step)
        rows = rows_for_step(earlier_steps + 1, len(store), per_step, self._job.config.train.seed)
        return store.take([rows[place]])[0]


def _without(flights: Sequence[_Flight], others: Sequence[_Flight]) -> list[_Flight]:
    draws = {flight.draw for flight in others}
    return [flight for flight in flights if flight.draw not in draws]


def _unused_draws(job: Job) -> Iterator[int]:
    """A resumed run plays again what was in flight, and nothing that was trained."""
    used = {line.get("draw") for _, line in backwards(job.run.samples_file)}
    return (draw for draw in count() if draw not in used)

"""Runs the user's reward in worker processes, so that a hang or a crash costs one sample."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from queue import SimpleQueue
from typing import Self

from flash.config.reward import RewardSpec
from flash.data.store import Example
from flash.environments.process import UserCodeProcess, end_all
from flash.environments.process import python_module as python_module
from flash.environments.reward import PROVIDED_ARGUMENTS, Completion, Progress, Score
from flash.errors import InputError, suggest


class RewardPool:
    """Workers load the reward in the background from the moment the pool is made."""

    def __init__(
        self,
        spec: str | RewardSpec,
        workers: int,
        timeout_seconds: float,
        redacts_output: bool = True,
    ) -> None:
        """Under a supervisor, which redacts all output itself, the pool need not."""
        self._spec, self.timeout_seconds = spec, timeout_seconds
        self._workers = [_Worker(spec, redacts_output) for _ in range(workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(workers)
        self.progress = Progress(0, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.is_closed = True
        end_all([worker.process for worker in self._workers])

    @cached_property
    def wants_groups(self) -> bool:
        """Whether a prompt's completions should be scored in one call."""
        return self._workers[0].needs()[1]

    def check_columns(self, columns: Mapping[str, str | None]) -> None:
        """Refuses a reward that does not load, or names an argument that some row lacks."""
        check_columns(str(self._spec), "the reward", self._workers[0].needs()[0], columns)

    def score(self, items: Sequence[tuple[Example, str | Completion]]) -> list[Score]:
        groups = [self.submit_group(example, [completion]) for example, completion in items]
        return [group.result()[0] for group in groups]

    def submit(self, example: Example, completion: Callable[[], str | Completion]) -> Future[Score]:
        """Returns at once. Even the completion's text is worked out on another thread."""
        return self._threads.submit(lambda: self._score(example, [completion()])[0])

    def submit_group(
        self, example: Example, completions: Sequence[str | Completion]
    ) -> Future[list[Score]]:
        return self._threads.submit(self._score, example, completions)

    def _score(self, example: Example, completions: Sequence[str | Completion]) -> list[Score]:
        worker = self._idle.get()
        try:
            return worker.score(example, completions, self.progress, self.timeout_seconds)
        finally:
            self._idle.put(worker)


def check_columns(
    source: str, taker: str, required: Iterable[str], columns: Mapping[str, str | None]
) -> None:
    """`columns` gives, for each, the place of a row that lacks it."""
    for name in required:
        if name not in columns:
            known = [*PROVIDED_ARGUMENTS, *columns]
            advice = suggest(name, known, f"It can take: {', '.join(dict.fromkeys(known))}.")
            raise InputError(
                f"{source}: {taker} takes '{name}', which is not a column of the data. {advice}"
            )
        if columns[name]:
            raise InputError(
                f"{columns[name]}: has no '{name}', which {taker} takes. "
                "Mend the row, or give that argument a default."
            )


class _Worker:
    _needs: tuple[list[str], bool] | None

    def __init__(self, spec: str | RewardSpec, redacts_output: bool) -> None:
        self._spec, self._redacts_output, self.is_closed = spec, redacts_output, False
        self._greeting = threading.Lock()
        self._start()

    def needs(self) -> tuple[list[str], bool]:
        """The reward's required columns, and whether it wants groups."""
        with self._greeting:
            self._needs = self._needs or self.process.greeting()
            return self._needs

    def score(
        self,
        example: Example,
        completions: Sequence[str | Completion],
        progress: Progress,
        timeout_each: float,
    ) -> list[Score]:
        if not completions:
            return []
        self.needs()
        connection, timeout = self.process.connection, timeout_each * len(completions)
        try:
            connection.send((example, completions, progress))
            if connection.poll(timeout):
                scores: list[Score] = connection.recv()
                return scores
            self.process.kill()
            error = f"The reward took over {timeout:g} s and was ended. See reward.timeout_seconds."
        except (EOFError, ConnectionError):
            error = f"The reward ended its process (exit code {self.process.kill()})."
        if not self.is_closed:
            self._start()
        return [Score(error=error)] * len(completions)

    def _start(self) -> None:
        with self._greeting:
            self._needs = None
            self.process = UserCodeProcess(
                f"{__package__}.reward_process", self._spec, self._redacts_output
            )

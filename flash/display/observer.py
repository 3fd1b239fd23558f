"""The observer that draws a launch on the console."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from flash.display import output
from flash.display.plan import print_headline, print_rental
from flash.display.results import print_detached, print_done, print_stopped
from flash.launch.observer import OnRows, Outcome
from flash.runs.directory import RunDirectory

if TYPE_CHECKING:
    from flash.supervision.supervisor import EventHandler

ROWS_FOR_EACH_LINE = 50_000


class ConsoleObserver:
    say = staticmethod(output.say)
    warn = staticmethod(output.warn)
    complain = staticmethod(output.complain)
    status = staticmethod(output.console.status)
    planned = staticmethod(print_headline)
    priced = staticmethod(print_rental)

    def __init__(self) -> None:
        self._started = time.monotonic()

    @contextmanager
    def reading(self) -> Iterator[OnRows]:
        done, status = 0, output.console.status("")

        def on_rows(rows: int) -> None:
            nonlocal done
            done += rows
            status.update(text := f"tokenising: {done:,} rows")
            if output.console.is_interactive:
                status.start()  # Not before, since a download draws its own bars.
            elif done % ROWS_FOR_EACH_LINE < rows:
                output.say(text)

        try:
            yield on_rows
        finally:
            status.stop()

    @contextmanager
    def progress(self, run: RunDirectory, algorithm: str, steps: int) -> Iterator["EventHandler"]:
        from flash.display.progress import Progress  # `flash runs` need not wait for Rich's bars.

        with Progress(algorithm, steps) as progress:
            yield progress.observe

    def ended(self, run: RunDirectory, outcome: Outcome) -> None:
        if outcome == "succeeded":
            print_done(run, self._started)
        elif outcome == "cancelled":
            print_stopped(run)
        else:
            print_detached(run)

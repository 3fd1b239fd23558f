"""`flash train` and `flash runs resume`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from flash import launch
from flash.cli.detach import is_detached, leave_the_terminal
from flash.config.load import LoadedConfig
from flash.display.observer import ConsoleObserver
from flash.display.output import print_json, say, speak_aside, warn
from flash.display.plan import print_plan
from flash.display.results import print_detached
from flash.launch.observer import Observer, StoppedFollowing
from flash.runs.catalog import summarize
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.supervision.supervisor import EventHandler


def run_training(loaded: LoadedConfig, dry_run: bool) -> None:
    if dry_run:
        print_plan(*launch.plan(loaded, tries_environment=True))
        return
    with _observer(as_json=False) as observer:
        launch.train(loaded, observer, follow=not is_detached())


def resume_training(
    run: RunDirectory,
    step: int | None,
    assignments: list[str],
    as_json: bool,
    update_code: bool = False,
) -> None:
    with speak_aside() if as_json else nullcontext(), _observer(as_json) as observer:
        launch.resume(run, step, assignments, observer, not is_detached(), update_code)
    if as_json:
        print_json(summarize(run))


@contextmanager
def _observer(as_json: bool) -> Iterator[Observer]:
    try:
        yield _DetachingObserver(as_json) if is_detached() else ConsoleObserver()
    except StoppedFollowing as error:
        sys.exit(error.exit_code)  # Its message has been printed already.


class _DetachingObserver(ConsoleObserver):
    """Leaves the terminal once a local run has started."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    @contextmanager
    def progress(self, run: RunDirectory, algorithm: str, steps: int) -> Iterator[EventHandler]:
        def observe(record: Record) -> None:
            if record["event"] == "warning":
                warn(record["message"])
            elif record["event"] == "started":
                say("Running in the background.")
                print_detached(run)
                if self._as_json:
                    print_json(summarize(run))
                leave_the_terminal()

        yield observe

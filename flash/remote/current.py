"""Runs as they are now, wherever they train. For a run that is here, this costs nothing."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from flash.errors import FlashError, InputError
from flash.runs.catalog import find_run
from flash.runs.directory import RunDirectory

Warn = Callable[[str], None]


def bring_up_to_date(run: RunDirectory, warn: Warn, checkpoint: int | None = None) -> None:
    """Fetches a remote run's records, and if it has ended its adapter and checkpoints.

    If the worker cannot be reached, the files stay as they were, with a warning.
    """
    if not run.is_running_remotely():
        return
    from flash.remote.monitor import JobMonitor

    try:
        JobMonitor(run).refresh(checkpoint)
    except FlashError as error:
        warn(f"{run.path.name} is shown as it was last seen. {error}")


def find_current_run(name: str | None, warn: Warn) -> RunDirectory:
    """`find_run`, brought up to date. The checkpoint in RUN/step-N is fetched too."""
    run, step = None, re.fullmatch(r"(.+?)(?:/checkpoints)?/step-(\d+)/?", name or "")
    if step:
        with suppress(InputError):
            run = find_run(step[1])
    if step and run:
        bring_up_to_date(run, warn, int(step[2]))
        return find_run(name)
    bring_up_to_date(run := find_run(name), warn)
    return run


def bring_all_up_to_date(folder: Path, warn: Warn) -> None:
    running = []
    for run in (RunDirectory(path.parent) for path in folder.absolute().glob("*/remote.json")):
        with suppress(InputError):  # The listing says what is wrong with it.
            running += [run] * run.is_running_remotely()
    if running:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda run: bring_up_to_date(run, warn), running))

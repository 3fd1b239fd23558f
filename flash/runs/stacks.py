"""How a run's process lets its supervisor ask for its stacks."""

import faulthandler
import os
import signal
from contextlib import suppress

from flash.runs.directory import RunDirectory

DUMP_SIGNAL = signal.SIGUSR2


def register_stack_dump(run: RunDirectory) -> None:
    """Lets the supervisor ask this process for its stacks, even while native code holds the GIL."""
    with suppress(OSError):
        run.stacks_folder.mkdir(exist_ok=True)
        faulthandler.register(DUMP_SIGNAL, (run.stacks_folder / str(os.getpid())).open("w"))

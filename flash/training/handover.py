"""A backend's process may start before its job is written. It imports, and then waits."""

import select
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from flash.training.job import Job

POLL_SECONDS = 0.02


def await_job(path: str, modules: Iterable[str]) -> Job:
    for name in modules:
        # With the job at hand, the same import happens where its failure is reported.
        if Path(path).exists():
            break
        try:
            import_module(name)
        except Exception:
            break
    while not Path(path).exists():
        # The supervisor never writes to standard input, so it is readable only once closed.
        if select.select([0], [], [], POLL_SECONDS)[0]:
            sys.exit(1)
    return Job.load(path)

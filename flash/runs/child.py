"""The child's side of supervision."""

import faulthandler
import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from flash.errors import FlashError
from flash.runs.directory import RunDirectory
from flash.runs.events import Events
from flash.runs.failures import describe, root_error
from flash.runs.processes import ProcessFamily


def run_supervised(work: Callable[[Events], None], run: RunDirectory) -> NoReturn:
    """Reports how `work` ended, and leaves without waiting on other libraries' exit handlers."""
    faulthandler.enable()
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    events, code = Events(run.events_file), 1
    try:
        work(events)
        events.finished()
        code = 0
    except BaseException as error:
        traceback.print_exc()
        events.error(describe(error), isinstance(root_error(error), FlashError))
    finally:
        os._exit(code)


def _end_with_supervisor() -> None:
    # The supervisor holds the other end of standard input, and never writes to it.
    os.read(0, 1)
    ProcessFamily(os.getpid()).end()
    os._exit(1)

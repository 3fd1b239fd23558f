"""The child's side of supervision."""

import faulthandler
import os
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from flash.errors import FlashError, Stopped
from flash.hardware.processes import ProcessFamily
from flash.runs.directory import RunDirectory
from flash.runs.events import Events
from flash.runs.failures import DISK_FULL_EXIT_CODE, classify, describe, root_error
from flash.runs.stacks import register_stack_dump
from flash.teachers.waits import waits


def run_supervised(work: Callable[[Events], None], run: RunDirectory) -> NoReturn:
    """Reports how `work` ended, and leaves without waiting on other libraries' exit handlers."""
    faulthandler.enable()
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    events, code = Events(run.events_file), 1
    waits.listener = events.wait
    try:
        with run.hold_for_workers():
            register_stack_dump(run)
            work(events)
        events.finished()
        code = 0
    except Stopped:
        code = 0
    except BaseException as error:
        kind = classify(error)
        if kind == "disk_full":
            code = DISK_FULL_EXIT_CODE
        traceback.print_exc()
        events.error(describe(error), isinstance(root_error(error), FlashError), kind)
    finally:
        os._exit(code)


def _end_with_supervisor() -> None:
    # The supervisor holds the other end of standard input, and never writes to it.
    os.read(0, 1)
    ProcessFamily(os.getpid()).end()
    os._exit(1)

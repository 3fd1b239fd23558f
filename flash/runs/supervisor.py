"""Runs a backend as a child process, follows its files, and leaves nothing running."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from flash.errors import RunError
from flash.runs.directory import RunDirectory
from flash.runs.failures import explain_exit
from flash.runs.jsonl import Follower, Record
from flash.runs.processes import ProcessFamily
from flash.runs.redact import redact
from flash.runs.standby import Launch as Launch
from flash.runs.standby import start

POLL_SECONDS = 0.1
POLLS_PER_CENSUS = 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Observer = Callable[[Record], None]
"""Gets each event, and each line of metrics as the event 'metrics'."""


def supervise(launch: Launch, run: RunDirectory, observe: Observer) -> None:
    """Returns if the child finished its work; else raises RunError or KeyboardInterrupt."""
    events, metrics = Follower(run.events_file), Follower(run.metrics_file)
    reported: list[Record] = []

    def relay() -> None:
        news = events.read()
        reported.extend(news)
        for record in [{"event": "metrics", **line} for line in metrics.read()] + news:
            observe(record)

    with _stop_requests() as stop:
        child = start(launch)
        family = ProcessFamily(child.pid)
        run.log_file.touch()
        copier = threading.Thread(target=_copy_log, args=(child.stdout, run.log_file), daemon=True)
        copier.start()
        try:
            polls = 0
            while child.poll() is None and not stop.is_set():
                if polls % POLLS_PER_CENSUS == 0:
                    family.observe()
                relay()
                polls += 1
                time.sleep(POLL_SECONDS)
        finally:
            family.end()
            child.wait()
            copier.join(timeout=5)
    relay()
    if child.returncode == 0 and any(event["event"] == "finished" for event in reported):
        return
    if stop.is_set():
        raise KeyboardInterrupt
    errors = [event for event in reported if event["event"] == "error"]
    raise RunError(explain_exit(errors, child.returncode, run.log_file))


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns signals into a flag, so that a second Ctrl-C cannot cut the clean-up short."""
    stop = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    # Under nohup, SIGHUP is ignored, and has to stay so.
    numbers = [n for n in STOP_SIGNALS if is_main and signal.getsignal(n) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _copy_log(output: IO[bytes], path: Path) -> None:
    with output, path.open("ab", buffering=0) as log:
        for line in output:
            # On a full disk, keep reading: the child would block on a pipe that nobody drains.
            with suppress(OSError):
                log.write(redact(line.decode(errors="replace")).encode())

"""`flash train` and `flash runs resume` for a remote worker: submits the job, and follows it."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import typer

from flash.cli.detach import is_detached
from flash.cli.output import complain, say, short_path, warn
from flash.cli.plan import print_headline, print_rental
from flash.cli.progress import Progress
from flash.cli.runs import print_detached, print_done, print_stopped, with_advice
from flash.config.load import LoadedConfig
from flash.errors import InputError, RunError
from flash.launch import dispatch
from flash.launch.inputs import scratch_folder
from flash.launch.preview import Preview, preview
from flash.launch.resume import Resumption
from flash.remote.job_spec import CANCELLED, JobResult
from flash.remote.monitor import EventRelay, JobMonitor
from flash.remote.store import Unreachable
from flash.runs.directory import RunDirectory


class _LetGo(BaseException):
    """This process is to end, and the run is not."""


def train_remotely(loaded: LoadedConfig) -> None:
    started = time.monotonic()
    with _previewed(loaded) as seen:
        _announce(seen)
        run = dispatch.start(seen, say)
    say(f"Run: {short_path(run.path)}")
    try:
        follow(run, started)
    except InputError:
        if not run.is_away():
            dispatch.withdraw(run)
        raise


def resume_remotely(run: RunDirectory, resumption: Resumption, step: int | None) -> bool:
    """Its caller owns the run. Returns whether there was anything to do."""
    with _previewed(resumption.loaded, resumption.step) as seen:
        if seen.inputs and resumption.is_finished(seen.inputs.steps):
            return False
        _announce(seen)
        say(f"Resuming {short_path(run.path)} from step {resumption.step}")
        dispatch.resume(run, seen, step, say)
    return True


def follow(run: RunDirectory, started: float) -> None:
    monitor = JobMonitor(run)
    try:
        ending = _first_news(monitor) if is_detached() else _watch(run, monitor)
    except (Unreachable, _LetGo) as error:
        complain(f"{error}\nFlash has stopped following the run, which goes on.".lstrip())
        print_detached(run)
        raise typer.Exit(1 if isinstance(error, Unreachable) else CANCELLED) from None
    if ending is None:
        say("Running on the worker.")
        print_detached(run)
    elif ending.code == 0:
        print_done(run, started)
    elif ending.code == CANCELLED:
        print_stopped(run)
        raise KeyboardInterrupt
    elif ending.code == InputError.exit_code:
        raise InputError(ending.message)
    else:
        raise with_advice(RunError(ending.message, ending.kind), run)


@contextmanager
def _previewed(loaded: LoadedConfig, steps_done: int = 0) -> Iterator[Preview]:
    dispatch.check_worker(loaded)
    with scratch_folder() as scratch:
        yield preview(loaded, scratch, will_train=True, steps_done=steps_done)


def _announce(seen: Preview) -> None:
    if seen.planned:
        print_headline(seen.planned)
    for warning in seen.warnings:
        warn(warning)
    if seen.rental:
        print_rental(seen.rental)
    else:
        say(f"Worker: the Ray cluster at {seen.loaded.config.worker.address}")


def _first_news(monitor: JobMonitor) -> JobResult | None:
    # A cluster has by now said whether it can meet the request. A rented machine takes minutes.
    return monitor.refresh() if monitor.handle.kind == "ray" else None


def _watch(run: RunDirectory, monitor: JobMonitor) -> JobResult:
    """Ctrl-C cancels, as it does here."""
    interrupts = 0
    with _letting_go(), _Display(run) as display:
        while True:
            try:
                if interrupts:
                    monitor.stop(at_once=interrupts > 1)
                return monitor.wait(say, display.update, may_call_off=not interrupts)
            except KeyboardInterrupt:
                if (interrupts := interrupts + 1) > 2:
                    raise _LetGo from None
                say(f"Asking the worker to stop{' without saving' * (interrupts > 1)}.")


@contextmanager
def _letting_go() -> Iterator[None]:
    """A closed terminal or a shutdown ends only this process."""

    def let_go(*_: object) -> None:
        raise _LetGo

    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, let_go) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Display(ExitStack):
    """The run's progress. Its length is certain only once the worker has planned it."""

    def __init__(self, run: RunDirectory) -> None:
        super().__init__()
        self._run, self._news, self._steps = run, EventRelay(run), None

    def update(self) -> None:
        record = self._run.record()
        if record["steps"] != self._steps:
            self.close()
            self._steps = record["steps"]
            self._progress = self.enter_context(Progress(record["algorithm"], record["steps"]))
        self._news.relay(self._progress.observe)

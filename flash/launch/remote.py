"""Trains on a remote machine: submits the job, and follows it to its end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from flash.config.load import LoadedConfig
from flash.errors import InputError, RunError
from flash.launch import dispatch
from flash.launch.advice import short_path, with_advice
from flash.launch.inputs import scratch_folder
from flash.launch.observer import Observer, StoppedFollowing
from flash.launch.preview import Preview, preview
from flash.launch.resumption import Resumption
from flash.launch.snapshots import staged
from flash.remote.job_spec import CANCELLED, JobResult
from flash.remote.monitor import EventRelay, JobMonitor
from flash.remote.store import Unreachable
from flash.runs.directory import RunDirectory

_STOPPED_FOLLOWING = "Flash has stopped following the run, which goes on."


class _Detach(BaseException):
    """This process is to end, and the run is not."""


def train(loaded: LoadedConfig, observer: Observer, follow: bool = True) -> RunDirectory:
    with _previewed(loaded, observer) as seen:
        _announce(seen, observer)
        run = dispatch.start(seen, observer.say)
    observer.say(f"Run: {short_path(run.path)}")
    try:
        await_result(run, observer, follow)
    except InputError:
        if not run.is_running_remotely():
            dispatch.withdraw(run)
        raise
    return run


def resume(resumption: Resumption, observer: Observer) -> bool:
    """Only submits, since its caller owns the run. Returns whether there was anything to do."""
    with _previewed(resumption.loaded, observer, resumption.step) as seen:
        if seen.inputs and resumption.is_finished(seen.inputs.steps):
            return False
        _announce(seen, observer)
        for warning in resumption.edit_warnings():
            observer.warn(warning)
        observer.say(f"Resuming {short_path(resumption.run.path)} from step {resumption.step}")
        step, update_code = resumption.named_step, resumption.update_code
        dispatch.resume(resumption.run, seen, step, observer.say, update_code)
    return True


def await_result(run: RunDirectory, observer: Observer, follow: bool = True) -> None:
    """Ends as a local run would. Without `follow`, only a result that is already known counts."""
    monitor = JobMonitor(run)
    try:
        result = _follow(run, monitor, observer) if follow else _early_result(monitor)
    except (Unreachable, _Detach) as error:
        observer.complain(account := f"{error}\n{_STOPPED_FOLLOWING}".lstrip())
        observer.ended(run, "left running")
        if isinstance(error, _Detach):
            raise KeyboardInterrupt from None
        raise StoppedFollowing(account) from None
    if result is None:
        observer.say("Running on the worker.")
        observer.ended(run, "left running")
    elif result.code == 0:
        observer.ended(run, "succeeded")
    elif result.code == CANCELLED:
        observer.ended(run, "cancelled")
        raise KeyboardInterrupt
    elif result.code == InputError.exit_code:
        raise InputError(result.message)
    else:
        raise with_advice(RunError(result.message, result.kind), run)


@contextmanager
def _previewed(loaded: LoadedConfig, observer: Observer, steps_done: int = 0) -> Iterator[Preview]:
    dispatch.check_worker(loaded)
    with scratch_folder() as scratch:
        loaded = staged(loaded, scratch)
        with observer.reading() as on_rows:
            seen = preview(loaded, scratch, will_train=True, steps_done=steps_done, on_rows=on_rows)
        yield seen


def _announce(seen: Preview, observer: Observer) -> None:
    if seen.planned:
        observer.planned(seen.planned)
    for warning in seen.warnings:
        observer.warn(warning)
    if seen.rental:
        observer.priced(seen.rental)
    else:
        observer.say(f"Worker: the Ray cluster at {seen.loaded.config.worker.address}")


def _early_result(monitor: JobMonitor) -> JobResult | None:
    # A cluster has by now said whether it can meet the request. A rented machine takes minutes.
    return monitor.refresh() if monitor.handle.kind == "ray" else None


def _follow(run: RunDirectory, monitor: JobMonitor, observer: Observer) -> JobResult:
    """Ctrl-C cancels, as it does a local run."""
    interrupts = 0
    with _detaching_on_signals(), _RemoteProgress(run, observer) as progress:
        while True:
            try:
                if interrupts:
                    monitor.stop(at_once=interrupts > 1)
                return monitor.wait(observer.say, progress.update, may_call_off=not interrupts)
            except KeyboardInterrupt:
                if (interrupts := interrupts + 1) > 2:
                    raise _Detach from None
                observer.say(f"Asking the worker to stop{' without saving' * (interrupts > 1)}.")


@contextmanager
def _detaching_on_signals() -> Iterator[None]:
    """A closed terminal or a shutdown ends only this process."""

    def detach(*_: object) -> None:
        raise _Detach

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, detach))
        yield


class _RemoteProgress(ExitStack):
    """A run's length is certain only once the remote machine has planned it."""

    def __init__(self, run: RunDirectory, observer: Observer) -> None:
        super().__init__()
        self._run, self._observer, self._events, self._steps = run, observer, EventRelay(run), None

    def update(self) -> None:
        record = self._run.record()
        if record["steps"] != self._steps:
            self.close()
            self._steps = record["steps"]
            progress = self._observer.progress(self._run, record["algorithm"], record["steps"])
            self._observe = self.enter_context(progress)
        self._events.relay(self._observe)

"""Keeps the directory of a remote run up to date, until its results have been fetched."""

import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from flash.errors import explaining_os_errors
from flash.hardware import locks
from flash.remote import mirror
from flash.remote.job_spec import CANCELLED, JobResult, Status
from flash.remote.ray.scheduler import RayScheduler
from flash.remote.scheduler import JobHandle, Scheduler
from flash.remote.skypilot.scheduler import SkyPilotScheduler
from flash.remote.store import Unreachable
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Follower, Record
from flash.supervision.journal import Journal

POLL_SECONDS = 1.0
SILENCE_SECONDS = 30.0
"""After this long without a word from the worker, its scheduler is asked."""


def open_scheduler(handle: JobHandle) -> Scheduler:
    return RayScheduler(handle) if handle.kind == "ray" else SkyPilotScheduler(handle)


class JobMonitor:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        handle = JobHandle.read(run)
        assert handle
        self.handle, self._scheduler = handle, open_scheduler(handle)
        self._is_stopping = False

    def refresh(self, checkpoint: int | None = None) -> JobResult | None:
        """Weights are fetched only at the end, apart from a checkpoint that is asked for."""
        with self._fetch_lock() as is_live:
            if is_live:
                self._refresh(f"checkpoints/step-{checkpoint}")
        return self.handle.ending

    def wait(
        self,
        tell: Callable[[str], None],
        look: Callable[[], None] = lambda: None,
        may_call_off: bool = False,
    ) -> JobResult:
        """`tell` hears of the worker and the connection, and `look` is called after each fetch.

        Raises Unreachable after worker.wait_minutes without a connection. With `may_call_off`, a
        job that has had no machine for that long is cancelled.
        """
        patience, note = 60 * self.handle.wait_minutes, ""
        began, lost_at = time.monotonic(), None
        while True:
            try:
                ending = self.refresh()
            except Unreachable as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    tell(f"The connection is lost, and the run goes on. {error}")
                if time.monotonic() - lost_at > patience:
                    raise
                time.sleep(min(POLL_SECONDS + (time.monotonic() - lost_at) / 4, 30))
                continue
            if lost_at is not None:
                lost_at = None
                tell("The connection is back.")
            if note != (note := self.handle.note) and note:
                tell(f"{note}...")
            look()
            if ending:
                return ending
            # A cluster's job keeps its own time. SkyPilot would look for a machine for ever.
            is_overdue = time.monotonic() - began > patience and not self.handle.has_started
            if is_overdue and may_call_off and self.handle.kind == "skypilot":
                return self._give_up_waiting(tell)
            time.sleep(POLL_SECONDS)

    def stop(self, at_once: bool) -> None:
        self._scheduler.stop(at_once)
        self._is_stopping = True

    def cancel(
        self, at_once: bool, warn: Callable[[str], None], tell: Callable[[str], None]
    ) -> None:
        """Stops the job, and waits for its files."""
        with suppress(Unreachable):
            if self.refresh():
                return
        try:
            self.stop(at_once)
        except Unreachable as error:
            if not at_once:
                advice = "If the worker is gone for good, --now gives the run up."
                raise Unreachable(f"{error}\nThe run is not cancelled. {advice}") from None
            self.abandon()
            warn(f"{error}\nThe job {self.handle.job} is given up here, but may still be running.")
        self.wait(tell)

    def abandon(self) -> None:
        """For a worker that is gone for good. Takes what its storage still has."""
        with self._fetch_lock() as is_live:
            if is_live:
                with suppress(Unreachable):
                    mirror.pull(self._scheduler.store(), self._run, lambda _: True)
                self._close(JobResult(CANCELLED))

    def _refresh(self, checkpoint: str) -> None:
        store, job = self._scheduler.store(), self.handle.job
        status = Status.read(store, job)
        ending = status.ending if status else None
        is_silent = not status or time.time() - status.time > SILENCE_SECONDS
        if not ending and (is_silent or self._is_stopping) and self._is_submitted():
            ending = self._scheduler.result()
            # The worker may have had its say in between.
            if ending and (status := Status.read(store, job)):
                ending = status.ending or ending
        advice = "The worker keeps the run's files; mend that, and try again."
        with explaining_os_errors(f"{self._run.path}: cannot be written", advice):
            manifest = mirror.pull(
                store, self._run, lambda name: bool(ending) or name == checkpoint
            )
        if ending and ending.code == 0 and not manifest:
            raise Unreachable("The run has succeeded, but its files are not in its storage.")
        handle = self.handle
        if status:
            handle = replace(handle, note=status.note, has_started=status.has_started)
        if manifest:
            handle = replace(handle, checkpoints=mirror.checkpoint_steps(manifest))
        if handle != self.handle:
            self.handle = handle
            handle.write(self._run)
        if ending:
            self._close(ending)
            with suppress(Unreachable):
                self._scheduler.release()

    def _is_submitted(self) -> bool:
        """Until the process that submits it lets go, a job that is unknown may be on its way."""
        return not locks.is_taken(self._run.lock_file)

    def _close(self, ending: JobResult) -> None:
        run = self._run
        if run.written_record()["state"] == "running":
            run.log_file.parent.mkdir(exist_ok=True)
            if ending.code == CANCELLED:
                run.finish("cancelled")
            else:
                run.finish("failed", ending.message, ending.kind)
            Journal(run.log_file).write(ending.message or "cancelled")
        self.handle = replace(self.handle, note="", ending=ending)
        self.handle.write(run)

    def _give_up_waiting(self, tell: Callable[[str], None]) -> JobResult:
        self.stop(at_once=True)
        self.wait(tell)
        return JobResult(
            1,
            f"No machine came in {self.handle.wait_minutes:g} minutes, so the job is cancelled. "
            "Choose another worker.gpu or worker.infra, or raise worker.wait_minutes.",
        )

    @contextmanager
    def _fetch_lock(self) -> Iterator[bool]:
        """One process fetches at a time. Gives whether this job is still the run's, and live."""
        with explaining_os_errors(f"{self._run.path}: cannot be written", kind=Unreachable):
            lock = (self._run.path / ".fetch").open("ab")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            handle = JobHandle.read(self._run)
            if handle and handle.job == self.handle.job:
                self.handle = handle
            elif not self.handle.ending:
                self.handle = replace(self.handle, ending=JobResult(CANCELLED))
            yield not self.handle.ending


class EventRelay:
    """What an observer of a local run would have been told."""

    def __init__(self, run: RunDirectory) -> None:
        self._run, self._events = run, Follower(run.events_file)
        self._events.skip()
        # Not followed by offset, since a resume takes lines back.
        self._shown = set(map(json.dumps, run.metrics()))

    def relay(self, observe: Callable[[Record], None]) -> None:
        lines = [line for line in self._run.metrics() if json.dumps(line) not in self._shown]
        self._shown.update(map(json.dumps, lines))
        for record in self._events.read() + [{"event": "metrics", **line} for line in lines]:
            observe(record)

"""Keeps the directory of a run that is away up to date, until its results are home."""

import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from flash.errors import InputError
from flash.hardware import locks
from flash.remote import mirror
from flash.remote.order import CANCELLED, Ending, Status
from flash.remote.scheduler import Ticket, open_scheduler
from flash.remote.store import Unreachable
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Follower, Record
from flash.supervision.journal import Journal

POLL_SECONDS = 1.0
SILENCE_SECONDS = 30.0
"""After this long without a word from the worker, its scheduler is asked."""


class Tracker:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        ticket = Ticket.read(run)
        assert ticket
        self.ticket, self._worker = ticket, open_scheduler(ticket)
        self._is_stopping = False

    def refresh(self, checkpoint: int | None = None) -> Ending | None:
        """Weights are fetched only at the end, apart from a checkpoint that is asked for."""
        with self._turn() as is_away:
            if is_away:
                self._refresh(f"checkpoints/step-{checkpoint}")
        return self.ticket.ending

    def wait(
        self,
        tell: Callable[[str], None],
        look: Callable[[], None] = lambda: None,
        may_call_off: bool = False,
    ) -> Ending:
        """`tell` gets news of the worker and the connection, and `look` is called after each fetch.

        Raises Unreachable after worker.wait_minutes without a connection. With `may_call_off`, a
        job that has had no machine for that long is cancelled.
        """
        patience, note = 60 * self.ticket.wait_minutes, ""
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
            if note != (note := self.ticket.note) and note:
                tell(f"{note}...")
            look()
            if ending:
                return ending
            # A cluster's job keeps its own time. SkyPilot would look for a machine for ever.
            is_overdue = time.monotonic() - began > patience and not self.ticket.has_started
            if is_overdue and may_call_off and self.ticket.kind == "skypilot":
                return self._give_up_waiting(tell)
            time.sleep(POLL_SECONDS)

    def stop(self, at_once: bool) -> None:
        self._worker.stop(at_once)
        self._is_stopping = True

    def abandon(self) -> None:
        """For a worker that is gone for good. Takes what its storage still has."""
        with self._turn() as is_away:
            if is_away:
                with suppress(Unreachable):
                    mirror.pull(self._worker.store(), self._run, lambda _: True)
                self._close(Ending(CANCELLED))

    def _refresh(self, checkpoint: str) -> None:
        store, job = self._worker.store(), self.ticket.job
        status = Status.read(store, job)
        ending = status.ending if status else None
        is_silent = not status or time.time() - status.time > SILENCE_SECONDS
        if not ending and (is_silent or self._is_stopping) and self._is_submitted():
            ending = self._worker.ending()
            # The worker may have had its say in between.
            if ending and (status := Status.read(store, job)):
                ending = status.ending or ending
        try:
            manifest = mirror.pull(
                store, self._run, lambda name: bool(ending) or name == checkpoint
            )
        except OSError as error:
            raise InputError(
                f"{self._run.path}: cannot be written ({error.strerror}). The worker keeps the "
                "run's files; mend that, and try again."
            ) from None
        if ending and ending.code == 0 and not manifest:
            raise Unreachable("The run has succeeded, but its files are not in its storage.")
        ticket = self.ticket
        if status:
            ticket = replace(ticket, note=status.note, has_started=status.has_started)
        if manifest:
            ticket = replace(ticket, checkpoints=mirror.checkpoint_steps(manifest))
        if ticket != self.ticket:
            self.ticket = ticket
            ticket.write(self._run)
        if ending:
            self._close(ending)
            with suppress(Unreachable):
                self._worker.release()

    def _is_submitted(self) -> bool:
        """Until the process that submits it lets go, a job that is unknown may be on its way."""
        return not locks.is_taken(self._run.lock_file)

    def _close(self, ending: Ending) -> None:
        run = self._run
        if run.written_record()["state"] == "running":
            run.log_file.parent.mkdir(exist_ok=True)
            if ending.code == CANCELLED:
                run.finish("cancelled")
            else:
                run.finish("failed", ending.message, ending.kind)
            Journal(run.log_file).write(ending.message or "cancelled")
        self.ticket = replace(self.ticket, note="", ending=ending)
        self.ticket.write(run)

    def _give_up_waiting(self, tell: Callable[[str], None]) -> Ending:
        self.stop(at_once=True)
        self.wait(tell)
        return Ending(
            1,
            f"No machine came in {self.ticket.wait_minutes:g} minutes, so the job is cancelled. "
            "Choose another worker.gpu or worker.infra, or raise worker.wait_minutes.",
        )

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """One process fetches at a time. Gives whether this job is still the run's, and away."""
        try:
            lock = (self._run.path / ".fetch").open("ab")
        except OSError as error:
            raise Unreachable(f"{self._run.path}: cannot be written ({error.strerror}).") from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            ticket = Ticket.read(self._run)
            if ticket and ticket.job == self.ticket.job:
                self.ticket = ticket
            elif not self.ticket.ending:
                self.ticket = replace(self.ticket, ending=Ending(CANCELLED))
            yield not self.ticket.ending


class News:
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

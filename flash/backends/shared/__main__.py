"""The shared process. It takes runs from its queue until its supervisor ends it."""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from flash.backends.shared.dispatcher import Caller, DispatchedBackend, Dispatcher
from flash.backends.start import PRELOADS, start_trainer
from flash.data.chat import Chat
from flash.models.process_cache import free_memory, process_cache
from flash.runs.events import Events
from flash.runs.heartbeat import Heartbeat
from flash.runs.job import Job
from flash.runs.job_queue import QueuedJob
from flash.runs.stacks import register_stack_dump
from flash.teachers.waits import Wait, waits
from flash.trainer.interface import Trainer
from flash.training.child import end_with_supervisor, report
from flash.training.handover import preload
from flash.training.loop import train

if TYPE_CHECKING:
    from flash.backends.verl.child.shared_engine import SharedEngine


class SharedProcess:
    def __init__(self, queue: Path) -> None:
        self._queue, self._dispatcher = queue, Dispatcher()
        self._seen: set[QueuedJob] = set()
        self._events: dict[Caller, Events] = {}
        self._engine: SharedEngine | None = None
        self._has_garbage = False

    def serve(self, is_over: Callable[[], bool] = lambda: False) -> None:
        waits.listener = self._announce
        while not is_over():
            for queued in QueuedJob.all_in(self._queue):
                if queued not in self._seen:
                    self._admit(queued)
            self._dispatcher.step()

    def _admit(self, queued: QueuedJob) -> None:
        job = Job.load(str(queued.path))
        caller = Caller(Heartbeat(job.run), queued.abort_file.exists)
        self._seen.add(queued)
        self._dispatcher.callers.add(caller)
        self._events[caller] = Events(job.run.events_file)
        threading.Thread(target=self._train, args=(queued, job, caller), daemon=True).start()

    def _train(self, queued: QueuedJob, job: Job, caller: Caller) -> None:
        dispatcher, events, code = self._dispatcher, self._events[caller], 1

        def start(chat: Chat) -> Trainer:
            starting = partial(dispatcher.with_the_trainer, self._start, job, events, chat)
            backend = dispatcher.call(caller, starting)
            return cast(Trainer, DispatchedBackend(backend, dispatcher, caller))

        try:
            code = report(partial(train, job, start), job.run, events)[0]
        finally:
            del self._events[caller]
            dispatcher.callers.remove(caller)
            dispatcher.send(caller, partial(self._release, job))
            queued.close(code)

    def _start(self, job: Job, events: Events, chat: Chat) -> Trainer:
        register_stack_dump(job.run)
        if self._has_garbage:
            self._has_garbage = False
            free_memory()
        if job.plan.backend == "embedded" or job.shared_by == 1 or not job.algorithm_spec.generates:
            return start_trainer(job, events, chat)
        from flash.backends.verl.child.shared_engine import SharedEngine

        self._engine = self._engine or SharedEngine()
        self._dispatcher.generate_batch = self._engine.generate
        return self._engine.join(job, events, chat)

    def _release(self, job: Job) -> None:
        if self._engine:
            self._engine.leave(job)
        process_cache.release()
        self._has_garbage = True

    def _announce(self, wait: Wait) -> None:
        for events in list(self._events.values()):
            events.wait(wait)


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=end_with_supervisor, daemon=True).start()
    process_cache.is_enabled = True
    preload(PRELOADS[sys.argv[2]])
    try:
        SharedProcess(Path(sys.argv[1])).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)

"""The worker's side of a job: fetches it, runs Flash on it there, and keeps the store up to date.

It can start on any machine at any time, and goes on from whatever the store holds.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from flash.errors import FlashError, InputError, explaining_os_errors
from flash.hardware.processes import ChildProcess
from flash.redact import SHIPPED_ROOT, keep_secret
from flash.remote import mirror, shipping
from flash.remote.hosting import shipped
from flash.remote.job_spec import CANCELLED, NOW, SAVE, JobResult, JobSpec, Status, job_file
from flash.remote.store import Store, Unreachable
from flash.runs.directory import RunDirectory

T = TypeVar("T")

POLL_SECONDS = 1.0
PUSH_SECONDS = 2.0
HEARTBEAT_SECONDS = 10.0
KILL_SECONDS = 20.0
UNSEEN_SECONDS = 600.0
"""What a rented machine is taken to be billed for before Flash starts on it, and after it ends."""
SAVING_SECONDS = 180.0
SPEC_FILE, RESULT_FILE = "order.json", "ending.json"
_SHOWN_LINES = 8
_OVER_THE_CAP = "The run was stopped, since it had spent what worker.max_cost allows."


def take_secrets(secrets: Mapping[str, str]) -> None:
    os.environ.update(secrets)
    for name in secrets:
        keep_secret(name)


def host(store: Store, job: str) -> JobResult:
    earlier = Status.read(store, job) or Status("", time.time())
    if earlier.ending:
        return earlier.ending
    try:
        return _Host(store, JobSpec.read(store, job), earlier).run()
    except InputError as error:
        return conclude(store, job, JobResult(error.exit_code, str(error), "bad_config"))


def conclude(store: Store, job: str, ending: JobResult) -> JobResult:
    """Ends a job on which no machine is working."""
    Status.update(store, job, note="", ending=ending)
    return ending


class _Host:
    def __init__(self, store: Store, spec: JobSpec, earlier: Status) -> None:
        self._store, self._spec, self._worker = store, spec, spec.worker
        self._began = time.monotonic() - earlier.machine_seconds
        self._began -= UNSEEN_SECONDS if spec.max_seconds else 0
        self._deadline = self._began + (spec.max_seconds or float("inf"))
        self._status = replace(earlier, has_started=True)
        self._request: bytes | None = None
        self._is_over_the_cap = False
        self._folder = self._make_folder()
        self._run = RunDirectory(shipped(self._folder, spec.run))

    def run(self) -> JobResult:
        self._retry(lambda: self._write_status("fetching the job's files"))
        parts = self._retry(lambda: shipping.receive(self._store, self._spec.job, self._folder))
        self._retry(lambda: mirror.pull(self._store, self._run, lambda _: True))
        with self._syncing():
            ending = self._work()
        if self._is_over_the_cap and ending.code:
            ending = JobResult(1, _OVER_THE_CAP)
        try:
            self._retry(lambda: mirror.push(self._run, self._store, is_last=True))
        except Unreachable as error:
            raise FlashError(
                f"{error}\nThe run is left on the worker, in {self._run.path}."
            ) from None
        self._status = replace(self._status, ending=ending)
        self._retry(lambda: self._write_status(""))
        with suppress(Unreachable):
            shipping.discard(self._store, self._spec.job, parts)
        shutil.rmtree(self._folder.parent, ignore_errors=True)
        return ending

    def _make_folder(self) -> Path:
        """A new one for each start, in case a machine that was given up on still writes."""
        parent = Path(self._worker.shared_folder or tempfile.gettempdir(), self._spec.job)
        advice = "Set worker.shared_folder to a folder that it can."
        with explaining_os_errors(f"The worker cannot write to {parent.parent}", advice):
            parent.mkdir(mode=0o700, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="", dir=parent))

    def _work(self) -> JobResult:
        spec, python = self._spec, Path(sys.executable)
        if spec.requirements:
            from flash.remote.requirements import install_command, layered_python

            self._report("installing the requirements")
            python, file = layered_python(self._folder / "venv"), spec.requirements
            command = install_command(python, shipped(self._folder, file))
            code, output = self._watch(command, Path(file).parent)
            if code and not self._request:
                return JobResult(
                    2, f"{file}: did not install on the worker.\n{output}", "bad_config"
                )
        self._report("")
        (self._folder / SPEC_FILE).write_text(json.dumps(vars(spec)))
        command = [str(python), "-P", "-u", "-m", "flash.cli.hosted"]
        code, output = self._watch(command, Path(spec.working_folder))
        with suppress(FileNotFoundError):
            return JobResult(**json.loads((self._folder / RESULT_FILE).read_bytes()))
        if self._request:
            return JobResult(CANCELLED)
        return JobResult(1, f"Flash ended on the worker with exit code {code}.\n{output}")

    def _watch(self, command: list[str], home_folder: Path) -> tuple[int, str]:
        """Returns the exit code, and the last of the output."""
        if self._wanted_stop():
            return CANCELLED, ""
        tail: deque[str] = deque(maxlen=_SHOWN_LINES)

        def show(line: bytes) -> None:
            tail.append(f"  {line.decode().rstrip()}")
            print(line.decode(), end="", flush=True)

        (folder := shipped(self._folder, home_folder)).mkdir(parents=True, exist_ok=True)
        with ChildProcess(command, self._variables(), folder) as process:
            process.copy_output(show)
            self._await(process)
        return process.returncode, "\n".join(tail)

    def _await(self, process: ChildProcess) -> None:
        passed_on, deadline = None, float("inf")
        while process.poll() is None and time.monotonic() < deadline:
            if (request := self._wanted_stop()) != passed_on:
                passed_on = request
                if request == NOW:
                    deadline = time.monotonic() + KILL_SECONDS
                    with suppress(OSError):
                        self._run.stop_file.write_bytes(NOW)
                process.terminate()
            time.sleep(0.1)

    def _wanted_stop(self) -> bytes | None:
        left = self._deadline - time.monotonic()
        if left < SAVING_SECONDS and self._request != NOW:
            self._is_over_the_cap |= self._request is None
            self._request = NOW if left < KILL_SECONDS else SAVE
        return self._request

    def _variables(self) -> dict[str, str]:
        variables = {SHIPPED_ROOT: str(shipped(self._folder))}
        if self._worker.nodes > 1 and "HF_HUB_CACHE" not in self._worker.env:
            variables["HF_HUB_CACHE"] = f"{self._worker.shared_folder}/hub"
        return variables

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        """On threads, so that slow storage cannot delay the spending cap."""
        is_over = threading.Event()

        def repeat(work: Callable[[], None], seconds: float) -> None:
            while not is_over.wait(seconds):
                with suppress(Unreachable, OSError):
                    work()

        push = partial(mirror.push, self._run, self._store)
        tasks = [(self._listen, POLL_SECONDS), (push, PUSH_SECONDS)]
        threads = [threading.Thread(target=repeat, args=task, daemon=True) for task in tasks]
        self._retry(self._listen)
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            is_over.set()
            for thread in threads:
                thread.join()

    def _listen(self) -> None:
        request = self._store.read(job_file(self._spec.job, "stop"))
        if request and self._request != NOW:
            self._request = request
        if time.time() - self._status.time > HEARTBEAT_SECONDS:
            self._report(self._status.note)

    def _report(self, note: str) -> None:
        with suppress(Unreachable):
            self._write_status(note)

    def _write_status(self, note: str) -> None:
        seconds = time.monotonic() - self._began
        self._status = replace(self._status, note=note, time=time.time(), machine_seconds=seconds)
        self._status.write(self._store, self._spec.job)

    def _retry(self, work: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + 60 * self._worker.wait_minutes, 1.0
        while True:
            try:
                return work()
            except Unreachable:
                if time.monotonic() > self._deadline or time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 30.0)

"""The run directory: a run's only state. docs/runs.md describes the format."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, Literal

from flash.errors import InputError, explaining_os_errors
from flash.hardware import locks
from flash.redact import redact_values
from flash.runs.jsonl import Follower, Record

FORMAT = 1
SWEEP_FILE = "sweep.json"
# A reader takes the lock for an instant, to see whether the run has an owner.
READER_SECONDS = 0.5
WORKERS_SECONDS = 60.0
RESERVE_BYTES = 1 << 16
OUTPUT_ADVICE = "Set 'output' to another folder."
_BEFORE_THE_RECORD = {"logs", "config.yaml", "plan.json", "inputs.json", "start", "code"}


class _RunPath:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, run: "RunDirectory | None", _: object = None) -> Path:
        return run.path / self._name if run else Path(self._name)


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    record_file = _RunPath("run.json")
    config_file = _RunPath("config.yaml")
    metrics_file = _RunPath("metrics.jsonl")
    samples_file = _RunPath("samples.jsonl")
    adapter = _RunPath("adapter")
    start_adapter = _RunPath("start")
    """A copy of lora.init_from, whose own folder may be pruned before this run resumes."""
    objects = _RunPath("from-python")
    """The functions and rows that the Python API was given. It writes them before all else."""
    job_handle_file = _RunPath("remote.json")
    """Says which remote worker has, or last had, the run."""
    events_file = _RunPath("logs/events.jsonl")
    log_file = _RunPath("logs/train.log")
    heartbeat_file = _RunPath("logs/.heartbeat")
    stacks_folder = _RunPath("logs/.stacks")
    lock_file = _RunPath(".lock")
    stop_file = _RunPath(".stop")
    _reserve_file = _RunPath(".reserve")
    _workers_file = _RunPath("logs/.workers")

    @property
    def is_in_a_sweep(self) -> bool:
        """Whether a sweep is going on with the run's folder."""
        sweep = RunDirectory(self.path.parent)
        return (sweep.path / SWEEP_FILE).is_file() and sweep.is_owned()

    def code(self, version: int) -> Path:
        """The run's copy of the user's code."""
        return self.path / "code" / str(version)

    def code_versions(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("code/*") if path.name.isdigit())

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (folder.name for folder in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[5:]) for name in names if name[5:].isdigit())

    def metrics(self, split: Literal["train", "eval"] | None = None) -> list[Record]:
        """The steps' lines, the evaluations', or by default both."""
        lines = Follower(self.metrics_file).read()
        if split is None:
            return lines
        return [line for line in lines if ("loss" in line) == (split == "train")]

    def check_unused(self) -> None:
        if self._holds_files() or self.is_owned():
            raise self._in_use()

    @contextmanager
    def create(self, record: Record, fill: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Makes the directory and owns it. Of two processes that race for it, one is refused.

        `fill` writes what a resume needs. Only then does run.json make the folder a run.
        """
        self.check_unused()
        with ExitStack() as stack:
            with explaining_os_errors(f"{self.path}: cannot be made", OUTPUT_ADVICE):
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self.own(self._in_use()))
                if self._holds_files():
                    raise self._in_use()
                self.log_file.parent.mkdir(exist_ok=True)
                fill()
                self.write_json("run.json", {"format": FORMAT, "state": "running", **record})
            yield

    @contextmanager
    def own(self, refusal: InputError | None = None) -> Iterator[None]:
        """Makes this process the only one that may write the run."""
        from flash.runs.owner import sign  # Listing runs need not wait for psutil.

        with ExitStack() as stack:
            advice = "Copy it to a folder of your own."
            with explaining_os_errors(f"{self.path}: cannot be written", advice):
                lock = stack.enter_context(self.lock_file.open("ab", buffering=0))
            if not locks.take(lock, READER_SECONDS) or self.is_running_remotely():
                raise refusal or InputError(
                    f"{self.path} is running, and a run has one owner. Follow it with "
                    "'flash runs logs --follow', or stop it with 'flash runs cancel'."
                )
            sign(lock)
            self.stop_file.unlink(missing_ok=True)
            stack.callback(self.stop_file.unlink, missing_ok=True)
            self._await_workers()
            # Room for the last word, should the disk fill up.
            stack.callback(self._reserve_file.unlink, missing_ok=True)
            with suppress(OSError):
                self._reserve_file.write_bytes(os.urandom(RESERVE_BYTES))
            yield

    def is_owned(self) -> bool:
        return locks.is_taken(self.lock_file) or self.is_running_remotely()

    def job_handle(self) -> Record | None:
        try:
            return dict(json.loads(self.job_handle_file.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"{self.job_handle_file}: is damaged. Remove it to open the run as it is here."
            ) from None

    def is_running_remotely(self) -> bool:
        """Whether a remote worker has the run, as far as is known here."""
        handle = self.job_handle()
        return handle is not None and not handle.get("ending")

    @contextmanager
    def hold_for_workers(self) -> Iterator[IO[bytes]]:
        """Keeps the next owner waiting while processes of a killed one may still write."""
        with self._workers_file.open("a+b") as hold:
            fcntl.flock(hold, fcntl.LOCK_SH)
            yield hold

    def record(self) -> Record:
        # Asked first, since the owner writes its last state just before it lets go.
        is_owned, record = self.is_owned(), self.written_record()
        if self.is_running_remotely():
            # Whatever the copy here says, the run is over only once its results are home.
            return record | {"state": "running", "error": None, "failure": None}
        return record if is_owned else _without_its_owner(record)

    def written_record(self) -> Record:
        try:
            record = json.loads(self.record_file.read_bytes())
            is_newer, _ = record["format"] > FORMAT, record["state"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.record_file}: is damaged, or not a Flash run's.") from None
        if is_newer:
            raise InputError(f"{self.path}: was written by a newer Flash. Upgrade to open it.")
        return dict(record)

    def begin_attempt(self, attempt: Record, **fields: Any) -> None:
        record = _without_its_owner(self.written_record())
        record["attempts"].append({"started": now(), "state": "running", **attempt})
        fresh = dict.fromkeys(("error", "failure", "stopped_by", "adapter_step"))
        self.write_json("run.json", record | fresh | {"state": "running", **fields})

    def fail_attempt(self, error: str, failure: str) -> None:
        """The run goes on."""
        record = self.written_record()
        record["attempts"][-1] |= _ending("failed", error, failure)
        self.write_json("run.json", record)

    def finish(
        self, state: str, error: str | None = None, failure: str | None = None, **fields: Any
    ) -> None:
        self._reserve_file.unlink(missing_ok=True)
        record = self.written_record()
        if record["attempts"][-1]["state"] == "running":
            record["attempts"][-1] |= _ending(state, error, failure)
        ending = {"state": state, "error": error, "failure": failure}
        self.write_json("run.json", record | ending | fields)

    def write_json(self, name: str, value: Any) -> None:
        self.write_text(name, json.dumps(redact_values(value), indent=2) + "\n")

    def write_text(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.draft"
        draft.write_text(text, encoding="utf-8")
        flush_to_disk([draft])
        draft.replace(self.path / name)

    def _await_workers(self) -> None:
        with suppress(FileNotFoundError), self._workers_file.open("r+b") as hold:
            if not locks.take(hold, WORKERS_SECONDS):
                raise InputError(
                    f"{self.path}: processes of its last attempt still run after "
                    f"{WORKERS_SECONDS:g} s. 'fuser {self._workers_file}' lists them; end them "
                    "and try again."
                )

    def _holds_files(self) -> bool:
        """What Flash left when it was killed before it wrote run.json does not count."""
        if not self.path.is_dir():
            return self.path.exists()
        names = {path.name for path in self.path.iterdir()}
        if {".lock", "logs"} <= names:
            names -= _BEFORE_THE_RECORD
        own = {".lock", ".reserve", self.objects.name}
        return any(name not in own and not fnmatch(name, ".*.draft") for name in names)

    def _in_use(self) -> InputError:
        return InputError(
            f"{self.path} already exists, and Flash never overwrites a run. "
            "Set 'output' to a new folder, or remove the key to get a fresh name."
        )


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which appears under its name only when it is complete and on disk."""
    draft = target.with_name(f".{target.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        flush_to_disk([*draft.iterdir(), draft])
        draft.rename(target)
        flush_to_disk([target.parent])
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def flush_to_disk(paths: Iterable[Path]) -> None:
    for path in paths:
        file = os.open(path, os.O_RDONLY)
        try:
            os.fsync(file)
        except OSError:
            # Some file systems cannot do this for a folder.
            if not path.is_dir():
                raise
        finally:
            os.close(file)


def _ending(state: str, error: str | None, failure: str | None) -> Record:
    return {"state": state, "ended": now()} | (
        {"failure": failure, "error": error} if error else {}
    )


def _without_its_owner(record: Record) -> Record:
    if record["state"] != "running":
        return record
    killed = {"state": "failed", "error": "Flash was killed before the run ended."}
    killed["failure"] = "infrastructure"
    for attempt in record.get("attempts", []):
        if attempt["state"] == "running":
            attempt |= killed
    return record | killed


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")

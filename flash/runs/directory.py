"""The run directory: a run's only state. docs/runs.md describes the format."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flash.errors import InputError
from flash.runs.jsonl import Follower, Record
from flash.runs.redact import redact_values

FORMAT = 1


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples_file(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def events_file(self) -> Path:
        return self.path / "logs" / "events.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "logs" / "train.log"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        names = (folder.name for folder in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[5:]) for name in names if name[5:].isdigit())

    def metrics(self) -> list[Record]:
        return Follower(self.metrics_file).read()

    def check_unused(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise self._in_use()

    @contextmanager
    def create(self, record: Record) -> Iterator[None]:
        """Makes the directory and owns it. Of two processes that race for it, one is refused."""
        self.check_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock_file.open("x")
        except OSError as error:
            if self._lock_file.exists():
                raise self._in_use() from None
            raise InputError(
                f"{self.path}: cannot be made ({error.strerror}). Set 'output' to another folder."
            ) from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.log_file.parent.mkdir()
            self.write_json("run.json", {"format": FORMAT, "state": "running", **record})
            yield

    def record(self) -> Record:
        # Asked first, since the owner writes its last state just before it lets go.
        is_owned = self._is_owned()
        try:
            record = json.loads(self.record_file.read_bytes())
            is_newer, state = record["format"] > FORMAT, record["state"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.record_file}: is damaged, or not a Flash run's.") from None
        if is_newer:
            raise InputError(f"{self.path}: was written by a newer Flash. Upgrade to open it.")
        if state == "running" and not is_owned:
            record |= {"state": "failed", "error": "Flash was killed before the run ended."}
        return dict(record)

    def finish(self, state: str, error: str | None = None) -> None:
        record = self.record()
        record["attempts"][-1] |= {"state": state, "ended": now()}
        self.write_json("run.json", record | {"state": state, "error": error})

    def write_json(self, name: str, value: Any) -> None:
        self.write_text(name, json.dumps(redact_values(value), indent=2) + "\n")

    def write_text(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.draft"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path / name)

    @property
    def _lock_file(self) -> Path:
        return self.path / ".lock"

    def _is_owned(self) -> bool:
        try:
            with self._lock_file.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _in_use(self) -> InputError:
        return InputError(
            f"{self.path} already exists, and Flash never overwrites a run. "
            "Set 'output' to a new folder, or remove the key to get a fresh name."
        )


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which appears under its name only when it is complete and on disk."""
    draft = target.with_name(f".{target.name}.draft")
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")

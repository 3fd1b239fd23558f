"""What the two sides tell each other about one job: one `flash train` or `flash runs resume`."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from flash import __version__
from flash.channel import release_name
from flash.config.worker import WorkerConfig
from flash.errors import FailureKind, InputError
from flash.redact import redact_values
from flash.remote.store import Source, Store, Unreachable

SECRET_CONFIG = "FLASH_SECRET_CONFIG"
"""The variable that carries the config's values that hold a secret."""
CANCELLED = 130
SAVE, NOW = b"save", b"now"


def job_file(job: str, name: str) -> str:
    return f".flash/jobs/{job}/{name}"


def check_release(theirs: str, worker: str = "The worker") -> None:
    """`theirs` is the client's. The two channels' builds of one version are the same code."""
    if theirs.partition(" ")[0] != __version__:
        raise InputError(
            f"{worker} has Flash {release_name()}, and the job came from Flash {theirs}. Install "
            "the same version on both, or use the worker image of yours."
        )


@dataclass(frozen=True)
class JobSpec:
    """Paths are those of the user's machine. Nothing in it is secret."""

    job: str
    algorithm: str
    config: dict[str, Any]
    run: str
    working_folder: str
    shipped_paths: list[str]
    """Those in the config whose files come with the job."""
    requirements: str | None = None
    attempts: int = 0
    """How many the run had made before this job."""
    step: int | None = None
    max_seconds: float | None = None
    """How much time on rented machines worker.max_cost buys."""
    release: str = field(default_factory=release_name)
    update_code: bool = False
    """Whether a resume takes the code that comes with the job, in place of the run's snapshot."""

    @property
    def worker(self) -> WorkerConfig:
        return WorkerConfig.model_validate(self.config["worker"])

    def write(self, store: Store) -> None:
        store.write(job_file(self.job, "order.json"), json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, store: Source, job: str) -> "JobSpec":
        if (data := store.read(job_file(job, "order.json"))) is None:
            raise InputError(
                "The worker does not find the job in worker.storage. That has to be one place for "
                "both sides: check the folder, or the endpoint in worker.env."
            )
        values = json.loads(data)
        check_release(values["release"])
        return cls(**values)


@dataclass(frozen=True)
class JobResult:
    code: int
    """As `flash train` would exit."""
    message: str = ""
    kind: FailureKind = "infrastructure"


@dataclass(frozen=True)
class Status:
    note: str
    time: float
    machine_seconds: float = 0.0
    has_started: bool = False
    """Whether a machine has ever taken the job."""
    ending: JobResult | None = None
    """Set only once all of the run's files are in the store."""

    def write(self, store: Store, job: str) -> None:
        store.write(job_file(job, "status.json"), json.dumps(redact_values(asdict(self))).encode())

    @classmethod
    def update(cls, store: Store, job: str, **changes: Any) -> None:
        replace(cls.read(store, job) or cls("", 0.0), time=time.time(), **changes).write(store, job)

    @classmethod
    def read(cls, store: Source, job: str) -> "Status | None":
        if (data := store.read(job_file(job, "status.json"))) is None:
            return None
        try:
            ending = (values := json.loads(data)).pop("ending")
            return cls(**values, ending=ending and JobResult(**ending))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Unreachable(f"The stored status of the job {job} is damaged.") from None

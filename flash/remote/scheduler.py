"""All that Flash asks of the scheduler that runs a remote job."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Protocol

from flash.remote.job_spec import JobResult, JobSpec
from flash.remote.store import Source, Store
from flash.runs.directory import RunDirectory


@dataclass(frozen=True)
class JobHandle:
    """A run's remote.json: how to find its job again, and what was last heard of it."""

    kind: str
    job: str
    address: str | None
    storage: str | None
    """The run's own place in worker.storage."""
    python: str | None
    wait_minutes: float
    note: str = ""
    has_started: bool = False
    checkpoints: list[int] = field(default_factory=list)
    ending: JobResult | None = None
    """Set only once the run's files are home."""

    def write(self, run: RunDirectory) -> None:
        run.write_json(run.job_handle_file.name, asdict(self))

    @classmethod
    def read(cls, run: RunDirectory) -> "JobHandle | None":
        if (values := run.job_handle()) is None:
            return None
        ending = values.pop("ending")
        return cls(**values, ending=ending and JobResult(**ending))


class Scheduler(Protocol):
    """Any method may raise Unreachable."""

    def submit(
        self, spec: JobSpec, secrets: Mapping[str, str], fill: Callable[[Store], None]
    ) -> None:
        """Has `fill` write the job's files, and sees to it that `host` is run on them: again on
        another machine if the first is lost, whether or not this one is still there."""

    def store(self) -> Source: ...

    def result(self) -> JobResult | None:
        """The scheduler's own account, if the job is over. The store has a better one, if any."""

    def stop(self, at_once: bool) -> None: ...

    def release(self) -> None:
        """The run's files are home."""

"""A supervised child that is not a run. Its events and log go to a scratch folder."""

import shutil
from contextlib import suppress
from pathlib import Path

from flash.errors import RunError
from flash.runs.directory import RunDirectory
from flash.supervision.standby import Launch
from flash.supervision.stopping import StopRequests
from flash.supervision.supervisor import Attempt, EventHandler


class SupervisedTask:
    def __init__(self, name: str, scratch: Path, home: RunDirectory) -> None:
        """If it fails, its log is kept in `home`, as logs/NAME/."""
        self._name, self._scratch, self._kept = name, scratch, home.log_file.with_name(name)
        self.directory = RunDirectory(scratch / "task")
        self.directory.log_file.parent.mkdir(parents=True)
        self.stop = StopRequests(self.directory)

    def run(self, launch: Launch, observe: EventHandler, stall_seconds: float | None) -> None:
        """Returns if the child finished its work; else raises RunError or KeyboardInterrupt."""
        try:
            with self.stop:
                attempt = Attempt(self.directory, observe, self.stop, stall_seconds, self._scratch)
                attempt.supervise(launch)
        except RunError as error:
            cause = str(error).replace("The training process", "Its process")
            cause = cause.replace(str(self.directory.log_file.parent), str(self._kept))
            raise RunError(f"The {self._name} failed: {cause}{self._keep()}", error.kind) from None

    def _keep(self) -> str:
        with suppress(OSError):  # The run may be someone else's.
            self._kept.mkdir(parents=True, exist_ok=True)
            for stacks in self.directory.log_file.parent.glob("stacks-*.txt"):
                shutil.copy(stacks, self._kept)
            return f"\nLog: {shutil.copy(self.directory.log_file, self._kept / 'output.log')}"
        return ""

"""How a launch tells its caller what is happening."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal, Protocol

from flash.errors import FlashError
from flash.runs.directory import RunDirectory

if TYPE_CHECKING:
    from flash.launch.planning import PlannedRun
    from flash.launch.rental import Rental
    from flash.supervision.supervisor import EventHandler

Outcome = Literal["succeeded", "cancelled", "left running"]
"""A failure is raised instead."""
OnRows = Callable[[int], None]
"""Is told the number of rows in each batch that has been tokenised."""


class StoppedFollowing(FlashError):
    """The connection to a remote run stayed lost, and the run goes on. The observer was told."""


class Observer(Protocol):
    def say(self, message: str, /) -> None: ...

    def warn(self, message: str, /) -> None: ...

    def complain(self, message: str, /) -> None: ...

    def status(self, activity: str, /) -> AbstractContextManager[object]:
        """Lasts as long as a slow activity that has no steps."""

    def reading(self) -> AbstractContextManager[OnRows]:
        """Lasts while the model is measured and the data is prepared."""

    def planned(self, planned: "PlannedRun") -> None: ...

    def priced(self, rental: "Rental") -> None: ...

    def progress(
        self, run: RunDirectory, algorithm: str, steps: int
    ) -> AbstractContextManager["EventHandler"]:
        """Lasts as long as training, and gives what receives its events and metrics."""

    def ended(self, run: RunDirectory, outcome: Outcome) -> None: ...

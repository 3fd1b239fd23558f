"""How a training process shows that work is getting done, between one step and the next."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flash.runs.directory import RunDirectory

SECONDS_BETWEEN_BEATS = 0.1
REHEARSING = "trying the largest pass"
_WIDTH = 96
_last_beats: dict[Path, tuple[str, float]] = {}
"""This process's latest activity in each run, and when it is due to be written again."""


@dataclass(frozen=True)
class Beat:
    time: float
    activity: str
    allowance: float
    """Seconds that may pass on top of the watchdog's limit, because another limit governs them."""


class Heartbeat:
    """Beat when a piece of work ends, never from a timer. A beat is cheap enough for any loop."""

    def __init__(self, run: RunDirectory) -> None:
        self._path = run.heartbeat_file

    def beat(self, activity: str, allowance: float = 0.0) -> None:
        now, (earlier, due) = time.monotonic(), _last_beats.get(self._path, ("", 0.0))
        if activity == earlier and now < due:
            return
        _last_beats[self._path] = activity, now + SECONDS_BETWEEN_BEATS
        # Overwritten in place, which needs no room on a full disk.
        file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(file, f"{time.time():.6f} {allowance:g} {activity}".ljust(_WIDTH).encode())
        finally:
            os.close(file)

    def again(self, *_: object) -> None:
        """More of whatever the run was last doing. It takes any arguments, to serve as a hook."""
        due = _last_beats.get(self._path, ("", 0.0))[1]
        if time.monotonic() >= due and (last := self.last()):
            self.beat(last.activity, last.allowance)

    def follow(self, model: Any) -> None:
        """Every pass of a transformers model counts as progress, however long an update is."""
        model.get_input_embeddings().register_forward_hook(self.again)

    def last(self) -> Beat | None:
        try:
            at, allowance, activity = self._path.read_text().strip().split(" ", 2)
            return Beat(float(at), activity, float(allowance))
        except (OSError, ValueError):
            return None

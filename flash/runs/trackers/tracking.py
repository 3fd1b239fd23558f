"""The supervisor's side. Nothing here waits on a tracker until the run has ended."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue

from flash.config.schema import TrackingConfig
from flash.environments.process import python_module
from flash.hardware.processes import ChildProcess
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.runs.setup import read_config
from flash.runs.trackers.relay import FAILURE
from flash.runs.trackers.sinks import Opening


class Tracking:
    def __init__(self, config: TrackingConfig, run: RunDirectory) -> None:
        self._config, self._run = config, run
        self._relays: list[_Relay] = []

    def open(self, algorithm: str, from_step: int) -> list[str]:
        """Returns warnings, as the other methods do."""
        config, run, warnings = self._config, self._run, []
        for name in dict.fromkeys(config.to):
            if not find_spec(name):
                fix = f"Run pip install '.[{name}]' in Flash's folder"
                warnings.append(f"{name} is not installed, so it gets no metrics. {fix}.")
                continue
            values = {"algorithm": algorithm, **read_config(run)}
            folder, title = str(run.path / "trackers" / name), config.name or run.path.name
            try:
                relay = _Relay(name, run.log_file.with_name(f"{name}.log"))
            except OSError as error:
                warnings.append(f"{name} did not start ({error.strerror}), so it gets no metrics.")
                continue
            relay.send(asdict(Opening(folder, config.project, title, values, from_step)))
            self._relays.append(relay)
        return warnings

    def log(self, line: Record) -> list[str]:
        metrics = {k: v for k, v in line.items() if k != "step" and isinstance(v, int | float)}
        for relay in self._relays:
            relay.send({"step": line["step"], "metrics": metrics})
        ended = [relay for relay in self._relays if relay.has_ended]
        self._relays = [relay for relay in self._relays if relay not in ended]
        return [warning for relay in ended if (warning := relay.end())]

    def rewind(self, step: int) -> None:
        for relay in self._relays:
            relay.send({"from_step": step})

    def close(self, state: str, is_hurried: Callable[[], bool]) -> list[str]:
        relays, self._relays = self._relays, []
        for relay in relays:
            relay.send({"state": state})
            relay.send(None)
        deadline = time.monotonic() + self._config.finish_seconds
        while time.monotonic() < deadline and not is_hurried():
            if all(relay.has_ended for relay in relays):
                break
            time.sleep(0.05)
        return [warning for relay in relays if (warning := relay.end())]


class _Relay:
    def __init__(self, name: str, log: Path) -> None:
        self._name, self._log, self._cause = name, log, ""
        self._queue: SimpleQueue[Record | None] = SimpleQueue()
        self._process = ChildProcess([*python_module("flash.runs.trackers.relay"), name], {})
        self._process.copy_output(self._record)
        threading.Thread(target=self._feed, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, message: Record | None) -> None:
        self._queue.put(message)

    def end(self) -> str | None:
        """What went wrong, if anything did."""
        code = self._process.poll()
        self.send(None)
        self._process.end()
        if code == 0:
            return None
        cause = self._cause or f"its process ended with code {code}"
        if code is None:
            cause = "it did not finish in time (see tracking.finish_seconds)"
        return (
            f"{self._name} lacks some metrics: {cause.rstrip('.')}. They are all in "
            f"metrics.jsonl. Log: {self._log}"
        )

    def _feed(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while (message := self._queue.get()) is not None:
                pipe.write(json.dumps(message, default=str).encode() + b"\n")
                pipe.flush()

    def _record(self, line: bytes) -> None:
        if line.startswith(FAILURE.encode()):
            self._cause = line.decode().removeprefix(FAILURE).strip()
        with self._log.open("ab") as log:
            log.write(line)

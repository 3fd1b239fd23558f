"""The supervisor's own lines in a run's log, which make it a whole account of the run."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from flash.redact import redact
from flash.runs.jsonl import Record

_OWN_LINE = re.compile(r"\[flash [\d :-]+\] ")
_SHOWN_METRICS = ("loss", "reward", "teacher_kl", "grad_norm", "step_seconds")


class Journal:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._phases: set[str] = set()

    def observe(self, record: Record) -> None:
        if record["event"] == "metrics":
            values = (
                f"{name} {value:.4g}"
                for name, value in record.items()
                if name.removeprefix("eval_") in _SHOWN_METRICS and value is not None
            )
            self.write("  ".join([f"step {record['step']}", *values]))
        elif record["event"] == "warning":
            self.write(f"warning: {record['message']}")
        elif record["event"] == "note" or (record["event"] == "phase" and self._is_new(record)):
            self.write(record["message"])

    def write(self, text: str) -> None:
        stamp = f"[flash {datetime.now():%Y-%m-%d %H:%M:%S}] "
        lines = "".join(f"{stamp}{line}\n" for line in redact(text).splitlines())
        with suppress(OSError), self._log.open("ab") as log:
            log.write(lines.encode(errors="replace"))

    def _is_new(self, phase: Record) -> bool:
        is_new = phase["message"] not in self._phases
        self._phases.add(phase["message"])
        return is_new


def is_own_line(line: str) -> bool:
    return bool(_OWN_LINE.match(line))

"""Does harm to a real run, on any backend, and checks that it recovers.

    python -m tests.supervision.drills kill,freeze,cancel grpo CONFIG output=NEW [KEY=VALUE ...]

`kill` and `freeze` hit the process with the most GPU memory, or else the backend's own. Give the
run enough steps to outlast the drills, a small train.save_every, and for `freeze` a
supervisor.stall_seconds that start-up stays within.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from flash.runs.directory import RunDirectory
from flash.runs.owner import holder

FLASH = [sys.executable, "-m", "flash"]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def backend_of(owner):
    for child in owner.children():
        with suppress(psutil.Error):
            if any(word.startswith("flash.backends.") for word in child.cmdline()):
                return child
    return None


def nvidia_smi(query):
    try:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        table = subprocess.run(command, capture_output=True, text=True).stdout
    except OSError:
        return []
    rows = [line.split(", ") for line in table.splitlines()]
    return [list(map(int, row)) for row in rows if all(cell.isdigit() for cell in row)]


class Drills:
    def __init__(self, run, patience_seconds=600):
        self.run, self._patience = run, patience_seconds

    def kill(self):
        self._await_failure(self._engine().kill, "infrastructure", "out_of_memory")

    def freeze(self):
        self._await_failure(self._engine().suspend, "hang")

    def cancel(self):
        self._engine()
        family, step = self._owner().children(recursive=True), self._step()
        subprocess.run([*FLASH, "runs", "cancel", self.run.path], check=True)
        assert self.run.record()["state"] == "cancelled" and not any(map(is_alive, family))
        assert step <= self._step() == self.run.checkpoint_steps()[-1]
        print("MiB in use on each GPU after the cancel:", nvidia_smi("--query-gpu=memory.used"))
        subprocess.run([*FLASH, "runs", "resume", self.run.path, "--detach"], check=True)

    def finish(self):
        self._wait(lambda: not self.run.is_owned())
        record = self.run.record()
        assert record["state"] == "succeeded", record["error"]
        steps = [line["step"] for line in self.run.metrics() if "loss" in line]
        assert steps == list(range(1, record["steps"] + 1))

    def _engine(self):
        """Once this attempt has saved a checkpoint."""
        start = self.run.record()["attempts"][-1]["from_step"]
        self._wait(lambda: max(self.run.checkpoint_steps(), default=0) > start)
        owner, held = self._owner(), dict(nvidia_smi("--query-compute-apps=pid,used_memory"))
        holders = [child for child in owner.children(recursive=True) if child.pid in held]
        return max(holders, key=lambda child: held[child.pid], default=backend_of(owner))

    def _await_failure(self, harm, *kinds):
        index = len(self.run.record()["attempts"]) - 1
        harm()
        self._wait(lambda: self.run.record()["attempts"][index]["state"] != "running")
        attempt = self.run.record()["attempts"][index]
        assert attempt.get("failure") in kinds, attempt
        print(f"{attempt['failure']}: {attempt['error']}")

    def _owner(self):
        owner = holder(self.run.lock_file)
        assert owner, "The run has ended. Give it more steps."
        return owner

    def _step(self):
        return max(line["step"] for line in self.run.metrics())

    def _wait(self, condition):
        deadline = time.monotonic() + self._patience
        while True:
            is_running = self.run.is_owned()
            if condition():
                return
            assert is_running and time.monotonic() < deadline, self.run.record()
            time.sleep(0.02)

    def perform(self, names):
        for name in names:
            attempts = len(self.run.record()["attempts"])
            getattr(self, name)()
            self._wait(lambda n=attempts: len(self.run.record()["attempts"]) > n)
        self.finish()


def drill(names, words, patience_seconds=600):
    (output,) = [word.removeprefix("output=") for word in words if word.startswith("output=")]
    run = RunDirectory(Path(output).absolute())
    subprocess.run([*FLASH, "train", *words, "--detach"], check=True)
    try:
        Drills(run, patience_seconds).perform(names)
    finally:
        if run.is_owned():
            subprocess.run([*FLASH, "runs", "cancel", run.path, "--now"])
    return run


if __name__ == "__main__":
    finished = drill(sys.argv[1].split(","), sys.argv[2:])
    subprocess.run([*FLASH, "runs", "show", finished.path])

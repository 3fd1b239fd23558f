"""What each of a hung run's processes was doing."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from flash.runs.directory import RunDirectory
from flash.runs.stacks import DUMP_SIGNAL

ANSWER_SECONDS = 2
SPY_SECONDS = 10


def collect_stacks(run: RunDirectory, processes: list[psutil.Process]) -> str:
    with ThreadPoolExecutor(8) as threads:
        ordered = sorted(processes, key=lambda process: process.pid)
        return "\n".join(threads.map(lambda process: _stacks_of(run, process), ordered))


def clear_stack_dumps(run: RunDirectory) -> None:
    shutil.rmtree(run.stacks_folder, ignore_errors=True)


def _stacks_of(run: RunDirectory, process: psutil.Process) -> str:
    try:
        heading = f"== process {process.pid}, {process.name()}, {process.status()}"
        dump_file = run.stacks_folder / str(process.pid)
        stacks = (_ask(process, dump_file) if dump_file.exists() else "") or _spy(process)
    except (psutil.Error, OSError):
        return f"== process {process.pid} has ended\n"
    return f"{heading}\n{stacks.strip() or 'It gave no Python stack.'}\n"


def _ask(process: psutil.Process, answer: Path) -> str:
    process.send_signal(DUMP_SIGNAL)
    process.resume()  # A stopped process takes no signal.
    text, deadline = "", time.monotonic() + ANSWER_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.1)
        earlier, text = text, answer.read_text(errors="replace")
        if text and text == earlier:
            break
    return text


def _spy(process: psutil.Process) -> str:
    """py-spy comes with Ray. It reads any Python process, where the system allows that."""
    spy = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")
    if spy is None:
        return ""
    command = [spy, "dump", "--nonblocking", "--pid", str(process.pid)]
    try:
        dump = subprocess.run(command, capture_output=True, timeout=SPY_SECONDS)
    except subprocess.TimeoutExpired:
        return ""
    return dump.stdout.decode(errors="replace")

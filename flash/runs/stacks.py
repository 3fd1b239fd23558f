"""What each of a hung run's processes was doing."""

import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from flash.runs.directory import RunDirectory

DUMP_SIGNAL = signal.SIGUSR2
ANSWER_SECONDS = 2
SPY_SECONDS = 10


def offer_stacks(run: RunDirectory) -> None:
    """Lets the supervisor ask this process for its stacks, even while native code holds the GIL."""
    with suppress(OSError):
        _folder(run).mkdir(exist_ok=True)
        faulthandler.register(DUMP_SIGNAL, (_folder(run) / str(os.getpid())).open("w"))


def collect_stacks(run: RunDirectory, processes: list[psutil.Process]) -> str:
    with ThreadPoolExecutor(8) as threads:
        ordered = sorted(processes, key=lambda process: process.pid)
        return "\n".join(threads.map(lambda process: _account(run, process), ordered))


def forget_offers(run: RunDirectory) -> None:
    shutil.rmtree(_folder(run), ignore_errors=True)


def _account(run: RunDirectory, process: psutil.Process) -> str:
    try:
        heading = f"== process {process.pid}, {process.name()}, {process.status()}"
        offer = _folder(run) / str(process.pid)
        stacks = (_ask(process, offer) if offer.exists() else "") or _spy(process)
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


def _folder(run: RunDirectory) -> Path:
    return run.log_file.with_name(".stacks")

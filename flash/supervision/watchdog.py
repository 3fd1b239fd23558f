"""Decides when a run has hung. What a process prints has no say: a stuck one may log forever."""

import getpass
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from flash.runs.heartbeat import Beat, Heartbeat
from flash.runs.jsonl import Record

COMPILERS = {"cc1", "cc1plus", "clang", "clang++", "cicc", "cudafe++", "nvcc", "ptxas", "ld"}
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"),
    *("TORCH_EXTENSIONS_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH"),
)


class Watchdog:
    def __init__(self, heartbeat: Heartbeat, limit_seconds: float | None) -> None:
        self._heartbeat, self._limit = heartbeat, limit_seconds
        self._latest = Beat(0.0, "starting", 0.0)
        self._last_beat: Beat | None = None
        self._compiled: dict[int, float] = {}
        self._idle, self._looked_at = 0.0, time.monotonic()
        self._waits_until = 0.0

    @property
    def activity(self) -> str:
        self._read_heartbeat()
        return self._latest.activity

    def observe(self, record: Record) -> None:
        if record["event"] == "phase":
            self._take(Beat(record["time"], record["message"], 0.0))
        elif record["event"] == "metrics":
            self._idle = 0.0
        self._waits_until = max(self._waits_until, record.get("until", 0.0))

    def observe_processes(self, processes: Iterable[psutil.Process]) -> None:
        """A compiler counts as progress while it computes."""
        compiled = {}
        for process in processes:
            with suppress(psutil.Error):
                if process.name() in COMPILERS:
                    compiled[process.pid] = sum(process.cpu_times()[:2])
        if compiled.items() - self._compiled.items():
            self._idle = 0.0
        self._compiled = compiled

    def has_expired(self) -> bool:
        now = time.monotonic()
        # Time in which this process did not run either, as after Ctrl-Z or a suspend, is left out.
        self._idle += min(now - self._looked_at, 1.0)
        self._looked_at = now
        if time.time() < self._waits_until:
            self._idle = 0.0
        self._read_heartbeat()
        if self._limit is None or self._idle < self._limit + self._latest.allowance:
            return False
        # Only now, since the caches can hold many files.
        written = max(_cache_writes(), default=0.0)
        self._idle = min(self._idle, time.time() - written)
        return self._idle >= self._limit + self._latest.allowance

    def _read_heartbeat(self) -> None:
        if (beat := self._heartbeat.last()) and beat != self._last_beat:
            self._last_beat = beat
            self._take(beat)

    def _take(self, beat: Beat) -> None:
        # Phases and beats come through two files, so not always in order.
        self._idle, self._latest = 0.0, max(beat, self._latest, key=lambda one: one.time)


def cache_folders() -> set[Path]:
    """Where downloads and compiled kernels land."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders = {home / name for name in ("huggingface", "vllm", "flashinfer", "torch_extensions")}
    folders |= {Path.home() / ".triton", Path.home() / ".nv"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        folders.add(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return folders | {Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)}


def _cache_writes() -> Iterator[float]:
    for cache in cache_folders():
        for folder, _, names in os.walk(cache):
            for name in (name for name in names if not name.endswith(".log")):
                with suppress(OSError):
                    written = Path(folder, name).lstat().st_mtime
                    # A file dated in the future would hide every hang.
                    if written <= time.time():
                        yield written

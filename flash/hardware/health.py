"""Whether this machine can train: its packages, driver, memory and disks."""

import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from flash.environments.process import python_module
from flash.hardware.machine import driver_version, this_machine
from flash.hardware.packages import installed_versions
from flash.hardware.requirements import Finding, gpu_findings, libcuda_version
from flash.units import GIB, gib

TESTED_GPU_STACK = {"verl": "0.9.1", "vllm": "0.24.0"}
LOW_DISK = 5 * GIB
LOW_SHARED_MEMORY = GIB
PROBE_SECONDS = 300
_INSTALL = "Run pip install '.[gpu]' in Flash's folder."


def examine() -> Iterator[Finding]:
    machine, versions = this_machine(), installed_versions()
    present = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    yield Finding("ok", "versions", present)
    yield Finding("ok", "host", f"{machine.cpus} CPUs, {gib(machine.memory_bytes)} of memory")
    gpu = machine.gpu
    findings = gpu_findings([gpu] if gpu else [], "vllm")
    for finding in findings:
        # The embedded backend still trains on such a card.
        yield replace(finding, status="warning") if finding.topic == "backend" else finding
    faulty = {finding.topic for finding in findings}
    uses_cuda = gpu and not faulty & {"driver", "gpu", "torch"}
    yield _try_device("cuda" if uses_cuda else "mps" if machine.has_mps else "cpu")
    yield _free_space("disk", Path.cwd(), LOW_DISK, "Models and checkpoints may not fit.")
    if gpu is None:
        if not any(finding.status == "problem" for finding in findings):
            yield Finding("ok", "backend", "embedded, since there is no NVIDIA GPU")
        return
    if faulty & {"backend", "gpu", "torch"}:
        return
    if "driver" not in faulty:
        yield _driver()
        yield Finding("ok", "backend", f"verl, on the {gpu.name} with {gib(gpu.memory_bytes)}")
    if gpu.used_bytes > GIB:
        yield Finding("warning", "gpu", f"other processes hold {gib(gpu.used_bytes)}")
    for package, tested in TESTED_GPU_STACK.items():
        found = versions[package] if find_spec(package) else None
        if (found or "").partition("+")[0] != tested:
            yield Finding("problem", package, f"needs {tested}, has {found or 'none'}. {_INSTALL}")
    advice = "Ray and NCCL need more; in Docker, pass --shm-size=8g."
    yield _free_space("shared memory", Path("/dev/shm"), LOW_SHARED_MEMORY, advice)


def _driver() -> Finding:
    version = driver_version() or "of unknown version"
    if cuda := libcuda_version():
        return Finding("ok", "driver", f"{version}, which runs CUDA {cuda}")
    advice = (
        "Put its folder in LD_LIBRARY_PATH, or in a container set "
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility."
    )
    return Finding("warning", "driver", f"{version}, but libcuda.so.1 does not load. {advice}")


def _try_device(device: str) -> Finding:
    """In a process of its own, since a broken driver can crash or hang."""
    command = [*python_module("flash.hardware.device_probe"), device]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding("problem", "torch", f"gave no answer on {device} in {PROBE_SECONDS} s")
    if probe.returncode == 0:
        return Finding("ok", "torch", f"computes a gradient on {device}")
    cause = (probe.stderr.strip().splitlines() or [f"exit code {probe.returncode}"])[-1]
    return Finding("problem", "torch", f"fails on {device}: {cause}")


def _free_space(topic: str, path: Path, low: int, advice: str) -> Finding:
    free = shutil.disk_usage(path).free if path.is_dir() else 0
    if free < low:
        return Finding("warning", topic, f"only {gib(free)} free in {path}. {advice}")
    return Finding("ok", topic, f"{gib(free)} free in {path}")

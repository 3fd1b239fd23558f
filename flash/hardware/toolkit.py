"""Whether this machine can build the CUDA kernels that some of vLLM's libraries ship as source."""

import os
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

# The release that the pinned torch is built with.
NVCC_RELEASE = "release 13."


def path_with_scripts() -> str:
    """A virtual environment's programs, such as ninja, are on PATH only once it is activated."""
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    return os.pathsep.join(dict.fromkeys(folders))


def has_toolkit() -> bool:
    """Looks where FlashInfer does, which takes a CUDA_HOME on trust."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    nvcc = on_path or Path(home or "/usr/local/cuda", "bin", "nvcc")
    tools = ("ninja", os.environ.get("CXX", "c++"))
    if not all(shutil.which(tool, path=path_with_scripts()) for tool in tools):
        return False
    try:
        return NVCC_RELEASE in subprocess.check_output([nvcc, "--version"], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return False


def can_use_flashinfer() -> bool:
    """flashinfer-jit-cache is its kernels, already built."""
    return bool(find_spec("flashinfer") and (find_spec("flashinfer_jit_cache") or has_toolkit()))

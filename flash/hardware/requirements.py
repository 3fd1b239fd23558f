"""What a run on this machine's GPUs needs of the driver, the cards and the C compiler.

`flash doctor` lists these findings, and the other commands refuse on them. None imports torch.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from flash.errors import InputError
from flash.hardware.gpus import CPU_ADVICE, OLD_CARD_ADVICE, UNKNOWN_CAPABILITY, Gpu, why_no_verl
from flash.hardware.machine import NvidiaSmiError, driver_version, query_cards, visible_cards
from flash.hardware.torch_build import TorchBuild, installed_torch

FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
"""By CUDA's major version. A driver runs every minor version of its own."""
PCI_DEVICES = Path("/sys/bus/pci/devices")
COMPILER_SECONDS = 30
_NVIDIA_VENDOR = "0x10de"
# nvidia-smi's exit codes for no card, no loaded driver and no NVML library.
_NOTHING_FOUND = (6, 9, 12)
_OLDEST_IN_CUDA_12 = (5, 0)
_NEWEST_IN_CUDA_12_6 = (9, 0)

Use = Literal["torch", "trainer", "vllm"]
"""The embedded backend, verl without generation, or anything that starts vLLM."""


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warning", "problem"]
    topic: str
    detail: str


def gpu_findings(gpus: Sequence[Gpu], use: Use) -> list[Finding]:
    """What is wrong, for a run on these cards. With none, why nvidia-smi listed none."""
    if not gpus:
        return list(_failed_query(use))
    build = installed_torch()
    if build and build.cuda is None:
        detail = (
            f"The installed torch was built without CUDA, so it cannot use the {gpus[0].name}. Run "
            f"pip install --force-reinstall -r requirements/gpu.txt in Flash's folder. {CPU_ADVICE}"
        )
        return [Finding("problem", "torch", detail)]
    kinds = {gpu.name: gpu for gpu in gpus}.values()
    findings = [finding for gpu in kinds for finding in _card(gpu, build, use)]
    # Advice on compilers is of no use for a card that verl will never run on.
    needs_compiler = use != "torch" and not findings
    if build and build.cuda:
        findings += _driver(build.cuda)
    return findings + list(_compiler(use) if needs_compiler else ())


def refuse_problems(findings: Sequence[Finding]) -> None:
    if problems := [finding.detail for finding in findings if finding.status == "problem"]:
        raise InputError("\n".join(problems))


def libcuda_version() -> int | None:
    """The CUDA major version of the library that torch will load, which may be cuda-compat's.

    This call needs no cuInit, so it takes no GPU memory and leaves the choice of cards open.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value // 1000


def _failed_query(use: Use) -> Iterator[Finding]:
    try:
        query_cards()
    except NvidiaSmiError as error:
        cause = f"nvidia-smi fails: {error}."
        if error.exit_code in _NOTHING_FOUND and not _has_nvidia_device():
            # Many cloud images carry nvidia-smi whether or not the machine has a card.
            yield Finding("warning", "driver", f"{cause} No card was found, so the CPU is used.")
            return
        if "mismatch" in cause:
            fix = "The driver was updated while it was loaded: reboot the machine."
        else:
            fix = "Reinstall NVIDIA's driver and reboot, or start the container with --gpus all."
        if use == "torch":
            yield Finding("warning", "driver", f"{cause} {fix} Until then, the CPU is used.")
        else:
            yield Finding("problem", "driver", f"{cause} {fix} {CPU_ADVICE}")


def _has_nvidia_device() -> bool:
    return any(file.read_text().strip() == _NVIDIA_VENDOR for file in PCI_DEVICES.glob("*/vendor"))


def _card(gpu: Gpu, build: TorchBuild | None, use: Use) -> Iterator[Finding]:
    if build and gpu.capability != UNKNOWN_CAPABILITY and not build.runs_on(gpu.capability):
        if gpu.capability < _OLDEST_IN_CUDA_12:
            fix = "No torch that Flash accepts has any."
        elif gpu.capability < min(*build.capabilities, _NEWEST_IN_CUDA_12_6):
            fix = OLD_CARD_ADVICE
        else:
            fix = "Install a torch that was built for it, and set worker.backend=embedded."
        built = ", ".join(f"{major}.{minor}" for major, minor in build.capabilities)
        detail = (
            f"The {gpu.name} has compute capability {gpu.capability_text}, and the installed "
            f"torch has kernels only for {built}. {_other_card(build)}{fix} {CPU_ADVICE}"
        )
        yield Finding("problem", "gpu", detail)
    elif use != "torch" and (reason := why_no_verl(gpu, has_kernels=True)):
        yield Finding("problem", "backend", reason)


def _other_card(build: TorchBuild) -> str:
    """A workstation's first card often only drives its screen."""
    for card in visible_cards():
        if build.runs_on(card.gpu.capability):
            return f"CUDA_VISIBLE_DEVICES={card.index} chooses the {card.gpu.name}. "
    return ""


def _driver(cuda: int) -> Iterator[Finding]:
    supported, first = libcuda_version(), FIRST_DRIVER.get(cuda)
    if supported and supported >= cuda:
        return
    version = driver_version()
    has_new_driver = bool(version and first and int(version.partition(".")[0]) >= first)
    if supported is None and (has_new_driver or not (version and first)):
        return
    if has_new_driver:
        detail = (
            f"NVIDIA driver {version} runs CUDA {cuda}, which torch needs, but the libcuda.so.1 "
            f"that is loaded stops at CUDA {supported}. Remove the older one, often cuda-compat's, "
            "from LD_LIBRARY_PATH and the linker's cache."
        )
    else:
        detail = (
            f"NVIDIA driver {version or 'on this machine'} is too old for CUDA {cuda}, which the "
            f"installed torch was built for. Update it{f' to {first} or newer' if first else ''}. "
            f"On a data-centre card, NVIDIA's cuda-compat package for CUDA {cuda} also works, "
            "with its folder first in LD_LIBRARY_PATH."
        )
    yield Finding("problem", "driver", f"{detail} {CPU_ADVICE}")


def _compiler(use: Use) -> Iterator[Finding]:
    if (fault := _why_triton_cannot_build()) is None:
        return
    if use == "vllm":
        detail = f"vLLM's Triton kernels are compiled as it runs. {fault}"
        yield Finding("problem", "compiler", f"{detail} Or set worker.backend=embedded.")
    else:
        detail = f"Training will be slower, without its Triton kernels. {fault}"
        yield Finding("warning", "compiler", detail)


def _why_triton_cannot_build() -> str | None:
    """Chooses the compiler and the headers as triton/runtime/build.py does."""
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        return (
            f"CC is '{named}', which is not a program. Set it to a C compiler, with no "
            "arguments, or unset it."
        )
    compiler = shutil.which(named or "gcc") or shutil.which("clang")
    if compiler is None:
        return (
            "There is no C compiler: neither gcc nor clang is on PATH, and CC is not set. Install "
            "one, as with 'apt install build-essential'."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_paths(scheme)["include"]
    if (error := _header_error(compiler, headers)) is None:
        return None
    if not Path(headers, "Python.h").is_file():
        package = "python{}.{}-dev".format(*sys.version_info)
        return f"Python.h is not in {headers}. Install it, as with 'apt install {package}'."
    return (
        f"The C compiler {compiler} fails on Python.h: {error}. Install the C library's headers, "
        "as with 'apt install build-essential', or set CC to another compiler."
    )


@cache
def _header_error(compiler: str, headers: str) -> str | None:
    """The compiler is asked, since it has search paths of its own."""
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        done = subprocess.run(
            command, input=b"#include <Python.h>\n", capture_output=True, timeout=COMPILER_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None  # A busy machine is no reason to refuse.
    except OSError as error:
        return error.strerror
    if done.returncode == 0:
        return None
    lines = done.stderr.decode(errors="replace").splitlines()
    return next((line for line in lines if "error" in line), f"exit code {done.returncode}")

"""The command and environment that start each backend."""

import os
from pathlib import Path

from flash.config.schema import Algorithm
from flash.environments.process import python_module
from flash.runs.standby import Launch, dismiss_unless
from flash.training.job import Job, job_file

EVENTS_VARIABLE = "FLASH_EVENTS_FILE"
CLUSTER_VARIABLE = "FLASH_RAY_CLUSTER"
"""On several nodes: the cluster's address, and the namespace and names of the GPUs reserved."""
ENGINE_VENDOR = "flash"
# The order of nvidia-smi, which the plan was made from. CUDA's own is fastest first.
_CARD_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
_VERL_DEFAULTS = _CARD_ORDER | {
    "NCCL_DEBUG": "WARN",
    "RAY_DEDUP_LOGS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    # Even where nvcc is at hand, building it would delay the first step.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
}


def launch_for(job: Job) -> Launch:
    launch = backend_launch(job.plan.backend, job.algorithm, job.plan.gpus, job.cpus, job.scratch)
    dismiss_unless(launch)
    job.save()
    return launch


def backend_launch(
    backend: str, algorithm: Algorithm, gpus: int, cpus: int, scratch: Path
) -> Launch:
    """Needs only what is known before the model and the data are read."""
    spans_nodes = CLUSTER_VARIABLE in os.environ
    preload = "sft" if algorithm == "sft" else "ray" if gpus > 1 else "lone"
    arguments = [str(job_file(scratch)), preload]
    if backend == "embedded":
        # torch would start a thread for each of the host's cores, whatever the container's limit.
        defaults = _unless_set(_CARD_ORDER | {"OMP_NUM_THREADS": str(cpus)})
        return Launch([*python_module("flash.backends.embedded"), *arguments], defaults)
    command, environment = python_module("flash.backends.verl.child"), _verl_environment()
    if not spans_nodes:
        # Ray's name for "listen on loopback only", on Linux too.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if algorithm == "sft" and gpus > 1 and not spans_nodes:
        torchrun = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={gpus}"]
        command = [*python_module("torch.distributed.run"), *torchrun, "--no-python", *command]
    return Launch([*command, *arguments], environment)


def _verl_environment() -> dict[str, str]:
    environment = _unless_set(_VERL_DEFAULTS)
    for name in {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & os.environ.keys():
        # vLLM's sleep allocator rejects it. The trainer turns it on for itself.
        options = os.environ[name].split(",")
        environment[name] = ",".join(o for o in options if "expandable_segments" not in o)
    return environment | {"VERL_ENGINE_VENDOR": ENGINE_VENDOR}


def environment_for_every_node() -> dict[str, str]:
    """A running cluster's workers inherit nothing from here. Ray lists these, so none is secret."""
    names = {*_verl_environment(), EVENTS_VARIABLE, "VERL_USE_EXTERNAL_MODULES"}
    return {name: os.environ[name] for name in names & os.environ.keys()}


def _unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}

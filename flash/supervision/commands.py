"""The command and environment that start each backend."""

import os
from pathlib import Path

from flash.backends.environment import (
    CARD_ORDER,
    unless_set,
    verl_environment,
)
from flash.config.algorithms import algorithm_spec
from flash.environments.process import python_module
from flash.hardware.machine import CLUSTER_VARIABLE
from flash.runs.job import Job, job_file
from flash.supervision.standby import Launch, dismiss_unless


def launch_for(job: Job) -> Launch:
    launch = backend_launch(job.plan.backend, job.algorithm, job.plan.gpus, job.cpus, job.scratch)
    dismiss_unless(launch)
    job.save()
    return launch


def backend_launch(backend: str, algorithm: str, gpus: int, cpus: int, scratch: Path) -> Launch:
    """Needs only what is known before the model and the data are read."""
    spans_nodes = CLUSTER_VARIABLE in os.environ
    generates = algorithm_spec(algorithm).generates
    preload = "sft" if not generates else "ray" if gpus > 1 else "single"
    arguments = [str(job_file(scratch)), preload]
    if backend == "embedded":
        # torch would start a thread for each of the host's cores, whatever the container's limit.
        defaults = unless_set(CARD_ORDER | {"OMP_NUM_THREADS": str(cpus)})
        return Launch([*python_module("flash.backends.embedded"), *arguments], defaults)
    command, environment = python_module("flash.backends.verl.child"), verl_environment()
    if not spans_nodes:
        # Ray's name for "listen on loopback only", on Linux too.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if not generates and gpus > 1 and not spans_nodes:
        torchrun = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={gpus}"]
        command = [*python_module("torch.distributed.run"), *torchrun, "--no-python", *command]
    return Launch([*command, *arguments], environment)

"""Runs a job on a rented GPU, as one of SkyPilot's managed jobs.

SkyPilot's controller, which is not on the user's machine, starts the job again after a pre-emption,
and releases the machine however the job ends.
"""

import shlex
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import yaml

from flash.channel import default_image, release_name
from flash.config.worker import WorkerConfig
from flash.errors import InputError
from flash.remote.job_spec import CANCELLED, NOW, SAVE, JobResult, JobSpec, job_file
from flash.remote.scheduler import JobHandle
from flash.remote.skypilot import cli as sky_cli
from flash.remote.store import Store, open_store

IMAGE_PYTHON = "/opt/flash/bin/python"
IMAGE_USER = "flash"
ASK_EVERY_SECONDS = 20.0
IMAGE_GB = 60
ENDED = ("SUCCEEDED", "CANCELLED", "FAILED")


class RentedMachine(Protocol):
    @property
    def accelerator(self) -> str: ...

    @property
    def highest_price(self) -> float:
        """In US dollars an hour."""

    @property
    def weight_bytes(self) -> int:
        """Of the models that it will download."""


class SkyPilotScheduler:
    def __init__(self, handle: JobHandle, rental: RentedMachine | None = None) -> None:
        assert handle.storage
        self._handle, self._rental, self._store = handle, rental, open_store(handle.storage)
        self._asked_at = -ASK_EVERY_SECONDS

    def submit(
        self, spec: JobSpec, secrets: Mapping[str, str], fill: Callable[[Store], None]
    ) -> None:
        assert self._rental
        task = make_task(self._handle, spec.worker, self._rental, list(secrets))
        fill(self._store)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "task.yaml")).write_text(yaml.safe_dump(task), encoding="utf-8")
            sky_cli.launch(file, spec.job, secrets)

    def store(self) -> Store:
        return self._store

    def result(self) -> JobResult | None:
        if time.monotonic() - self._asked_at < ASK_EVERY_SECONDS:
            return None
        name, job = self._handle.job, sky_cli.job(self._handle.job)
        self._asked_at = time.monotonic()
        if job is None:
            advice = f"'sky jobs logs --refresh --name {name}' shows its output, if it ever ran."
            return JobResult(1, f"The job is over, and its machine left no word.\n  {advice}")
        if not job["status"].startswith(ENDED):
            return None
        if job["status"] == "CANCELLED":
            return JobResult(CANCELLED)
        cause = job.get("failure_reason") or (
            f"The image has to have Flash {release_name()}, and access to worker.storage."
        )
        advice = f"'sky jobs logs {job['job_id']}' shows its output."
        return JobResult(1, f"SkyPilot ended the job as {job['status']}. {cause}\n  {advice}")

    def stop(self, at_once: bool) -> None:
        try:
            self._store.write(job_file(self._handle.job, "stop"), NOW if at_once else SAVE)
        finally:
            # Only a machine that is up can save. Any other has to be called off.
            job = sky_cli.job(self._handle.job)
            is_live = job is not None and not job["status"].startswith(ENDED)
            if job and is_live and (at_once or job["status"] != "RUNNING"):
                sky_cli.cancel(self._handle.job)
        self._asked_at = -ASK_EVERY_SECONDS

    def release(self) -> None:
        """The controller has done that."""


def image_of(worker: WorkerConfig) -> str:
    if worker.image is None and "/" not in default_image():
        raise InputError(
            f"This build of Flash came without a published image. Build Dockerfile.worker as "
            f"{default_image()}, push it to a registry, and set worker.image."
        )
    return (worker.image or default_image()).removeprefix("docker:")


def make_task(
    handle: JobHandle, worker: WorkerConfig, rental: RentedMachine, secrets: list[str]
) -> dict[str, Any]:
    assert handle.storage
    resources = {
        "accelerators": {rental.accelerator: worker.gpus},
        "use_spot": worker.spot,
        "max_hourly_cost": rental.highest_price,
        "image_id": f"docker:{image_of(worker)}",
        "disk_size": max(256, IMAGE_GB + 4 * round(rental.weight_bytes / 1e9)),
    }
    python, module = worker.python or IMAGE_PYTHON, "flash.remote.skypilot.job"
    return {
        "name": handle.job,
        "resources": resources | ({"infra": worker.infra} if worker.infra else {}),
        # On RunPod, SkyPilot logs in as root unless it is told the image's user.
        "envs": {"SKYPILOT_RUNPOD_DOCKER_USERNAME": IMAGE_USER} | worker.env,
        "secrets": dict.fromkeys(secrets),
        "run": shlex.join([python, "-P", "-m", module, handle.storage, handle.job, *secrets]),
    }

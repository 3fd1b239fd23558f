"""Runs a job on a Ray cluster, through the Jobs API. job.py is what the job runs."""

import json
import re
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from flash.channel import default_image, release_name
from flash.errors import InputError
from flash.remote.job_spec import CANCELLED, NOW, JobResult, JobSpec, Status
from flash.remote.ray.api import RayApi, package_name
from flash.remote.scheduler import JobHandle
from flash.remote.store import Source, Store, Unreachable, open_store
from flash.units import GIB, MIB, gib

JOB_MODULE = "flash.remote.ray.job"
REFUSAL = "Flash refused the job: "
PACKAGE_BYTES = 64 * MIB  # The dashboard takes at most 100 MiB a request.
LARGEST_UPLOAD = 2 * GIB
# Ray's own patience with a job that it has asked to stop is 3 s. Flash saves first.
STOP_SECONDS = 3600


def log_store_folder(job: str) -> str:
    """Without worker.storage, the store is here in the head's log folder, which the API serves."""
    return f"flash/{job}"


class RayScheduler:
    def __init__(self, handle: JobHandle) -> None:
        assert handle.address
        self._handle, self._api = handle, RayApi(handle.address)
        self._store: Source = (
            open_store(handle.storage) if handle.storage else _LogStore(self._api, handle.job)
        )

    def submit(
        self, spec: JobSpec, secrets: Mapping[str, str], fill: Callable[[Store], None]
    ) -> None:
        storage, packages = self._handle.storage, _Packages(self._api, spec.job)
        self._api.check()
        try:
            fill(open_store(storage) if storage else packages)
            # A job's runtime_env is shown to anyone who lists jobs, so the secrets go this way.
            envelope = {"storage": storage, "env": spec.worker.env, "secrets": dict(secrets)}
            packages.put("envelope", json.dumps(envelope | {"files": packages.files}).encode())
        finally:
            packages.let_expire()
        self._api.submit(
            {
                "submission_id": spec.job,
                "entrypoint": self._entrypoint("run", spec.release),
                "runtime_env": {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}},
                "metadata": {"flash": spec.release},
            }
        )
        self._await_status()

    def store(self) -> Source:
        return self._store

    def result(self) -> JobResult | None:
        job, address = self._api.job(self._handle.job), self._api.address
        if job is None:
            return JobResult(1, f"The Ray cluster at {address} no longer knows the job.")
        if job["status"] in ("PENDING", "RUNNING"):
            return None
        said = job.get("message") or ""
        if job["status"] == "STOPPED":
            return JobResult(CANCELLED)
        if REFUSAL in said:
            return JobResult(2, said.rpartition(REFUSAL)[2].strip(), "bad_config")
        if job.get("driver_exit_code") == 127 or re.search(r"No module named '?flash", said):
            lack = (
                f"The cluster's {self._handle.python or 'python3'} has no Flash that takes jobs, "
                f"and this is Flash {release_name()}. Run the image {default_image()} there, "
                "install this version, or set worker.python."
            )
            return JobResult(2, lack, "bad_config")
        last_lines = "\n  ".join(said.strip().splitlines()[-8:])
        return JobResult(1, f"Ray ended the job {self._handle.job}:\n  {last_lines}")

    def stop(self, at_once: bool) -> None:
        if at_once:
            packages = _Packages(self._api, self._handle.job)
            packages.put("stop", NOW)
            packages.let_expire()
        self._api.stop(self._handle.job)

    def release(self) -> None:
        if isinstance(self._store, _LogStore) and self._store.node:
            here = {"ray.io/node-id": self._store.node}
            entrypoint = self._entrypoint("forget")
            self._api.submit({"entrypoint": entrypoint, "entrypoint_label_selector": here})

    def _entrypoint(self, command: str, *arguments: str) -> str:
        python = self._handle.python or "python3"
        words = [python, "-P", "-m", JOB_MODULE, command, self._handle.job, *arguments]
        return f"exec {shlex.join(words)}"

    def _await_status(self) -> None:
        """The job writes its first once it knows that the cluster can meet the request."""
        deadline = time.monotonic() + 60 * self._handle.wait_minutes
        # From here on the job exists, and a lost connection is for whoever follows it.
        with suppress(Unreachable):
            while time.monotonic() < deadline and not self.result():
                if Status.read(self._store, self._handle.job):
                    return
                time.sleep(0.2)


class _LogStore:
    def __init__(self, api: RayApi, job: str) -> None:
        self._api, self._job = api, job
        self.node: str | None = None

    def read(self, name: str) -> bytes | None:
        self.node = self.node or (self._api.job(self._job) or {}).get("driver_node_id")
        if self.node is None:
            return None
        return self._api.read_file(self.node, f"{log_store_folder(self._job)}/{name}")


class _Packages:
    """A store that can only be filled, and whose files the job takes from the head's memory."""

    def __init__(self, api: RayApi, job: str) -> None:
        self._api, self._job, self._size = api, job, 0
        self._sent: list[str] = []
        self.files: dict[str, list[str]] = {}

    def read(self, name: str) -> None:
        return None

    def write(self, name: str, data: bytes) -> None:
        self._size += len(data)
        if self._size > LARGEST_UPLOAD:
            raise InputError(
                f"The job's files come to over {gib(LARGEST_UPLOAD)}, too much for the memory of "
                "Ray's head. Set worker.storage, or list where the cluster has them in "
                "worker.mounts."
            )
        self.files[name] = []
        for start in range(0, len(data), PACKAGE_BYTES):
            self.files[name].append(part := str(len(self._sent)))
            self.put(part, data[start : start + PACKAGE_BYTES])

    def delete(self, name: str) -> None:
        del self.files[name]

    def put(self, name: str, data: bytes) -> None:
        self._api.upload(package_name(self._job, name), data)
        self._sent.append(package_name(self._job, name))

    def let_expire(self) -> None:
        for package in self._sent:
            self._api.let_expire(package)

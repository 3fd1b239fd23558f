"""A Ray job's entry point. It stays on the head, reserves the GPUs, and replaces a lost node."""

import json
import logging
import os
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.experimental import internal_kv

from flash.errors import FlashError, InputError, count
from flash.redact import redact
from flash.remote import mirror
from flash.remote.host import conclude, take_secrets
from flash.remote.job_spec import (
    CANCELLED,
    SAVE,
    JobResult,
    JobSpec,
    Status,
    check_release,
    job_file,
)
from flash.remote.ray.api import package_name
from flash.remote.ray.needs import Needs, Resources, describe
from flash.remote.ray.nodes import HeadStore, refusal_of, start_host
from flash.remote.ray.scheduler import REFUSAL, log_store_folder
from flash.remote.store import FolderStore, Store, Unreachable, open_store

POLL_SECONDS = 0.5


class _JobEnded(Exception):
    def __init__(self, ending: JobResult) -> None:
        self.ending = ending


class JobDriver:
    def __init__(self, job: str) -> None:
        self._job, self._is_signalled = job, False
        self._request: bytes | None = None
        signal.signal(signal.SIGTERM, self._on_signal)
        envelope = json.loads(self._take("envelope") or b"null")
        if envelope is None:
            raise InputError("The job waited so long that Ray dropped its files. Start it again.")
        self._secrets: dict[str, str] = envelope["secrets"]
        os.environ.update(envelope["env"])
        take_secrets(self._secrets)
        self._storage: str | None = envelope["storage"]
        self._store = open_store(self._storage) if self._storage else FolderStore(_log_store(job))
        for name, parts in envelope["files"].items():
            self._store.write(name, b"".join(self._take(part) or b"" for part in parts))
        self._spec = JobSpec.read(self._store, job)

    def run(self) -> JobResult:
        try:
            return self._until_done()
        except _JobEnded as ended:
            ending = ended.ending
        except InputError as error:
            ending = JobResult(error.exit_code, str(error), "bad_config")
        return conclude(self._store, self._job, ending)

    def _until_done(self) -> JobResult:
        needs = Needs.of(self._spec.worker, _live_nodes())
        _check_possible(needs)
        theirs = self._storage or HeadStore(_log_store(self._job))
        losses, furthest, note = 0, 0, f"waiting for {needs}"
        while True:
            Status.update(self._store, self._job, note=note)
            with self._reserved(needs) as groups:
                if ending := self._run_host(groups, theirs):
                    return ending
            newest = max(mirror.checkpoint_steps(mirror.read_manifest(self._store)), default=0)
            losses, furthest = 1 if newest > furthest else losses + 1, newest
            if losses > self._spec.config["supervisor"]["max_retries"]:
                problem = f"The run lost its node {count(losses, 'time')} without a new checkpoint."
                raise _JobEnded(JobResult(1, problem))
            note = f"a node was lost; waiting for {needs}, to go on from step {newest}"

    @contextmanager
    def _reserved(self, needs: Needs) -> Iterator[dict[str, Any]]:
        names = (f"node-{number}-{os.urandom(4).hex()}" for number in range(needs.nodes))
        groups = {n: ray.util.placement_group(needs.bundles(), "STRICT_PACK", n) for n in names}
        minutes = self._spec.worker.wait_minutes
        deadline = time.monotonic() + 60 * minutes
        try:
            while not all(group.wait(POLL_SECONDS) for group in groups.values()):
                if self._pass_on_a_stop():
                    raise _JobEnded(JobResult(CANCELLED))
                if time.monotonic() > deadline:
                    problem = (
                        f"The run waited {minutes:g} minutes for {needs}. The cluster has "
                        f"{_inventory(_live_nodes())}. Free or add some, or raise "
                        "worker.wait_minutes."
                    )
                    raise _JobEnded(JobResult(1, problem))
            yield groups
        finally:
            for group in groups.values():
                ray.util.remove_placement_group(group)

    def _run_host(self, groups: dict[str, Any], store: Store | str) -> JobResult | None:
        """None if a node was lost."""
        try:
            task, others = start_host(self._spec, groups, store, self._secrets)
            while not ray.wait([task], timeout=POLL_SECONDS)[0]:
                self._pass_on_a_stop()
                if others and others - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
                    ray.cancel(task, force=True)
            ending: JobResult = ray.get(task)
            return ending
        except RayTaskError as error:
            if isinstance(error.cause, FlashError | OSError):
                raise _JobEnded(
                    JobResult(getattr(error.cause, "exit_code", 1), str(error.cause))
                ) from None
            raise refusal_of(error, self._spec) from None
        except RayError:
            if self._pass_on_a_stop():
                raise _JobEnded(JobResult(CANCELLED)) from None
            return None

    def _pass_on_a_stop(self) -> bool:
        request = self._take("stop", keep=True) or (SAVE if self._is_signalled else None)
        if request and request != self._request:
            with suppress(Unreachable):
                self._store.write(job_file(self._job, "stop"), request)
                self._request = request
        return request is not None

    def _take(self, name: str, keep: bool = False) -> bytes | None:
        key = f"gcs://{package_name(self._job, name)}"
        data: bytes | None = internal_kv._internal_kv_get(key)
        if not keep:
            internal_kv._internal_kv_del(key)
        return data

    def _on_signal(self, *_: object) -> None:
        self._is_signalled = True


def _check_possible(needs: Needs) -> None:
    # Under KubeRay or Ray's launcher, an autoscaler may add a kind of node that is not there yet.
    may_grow = (
        "RAY_CLUSTER_NAME" in os.environ or (Path.home() / "ray_bootstrap_config.yaml").exists()
    )
    if not may_grow and not needs.are_met_by(nodes := _live_nodes()):
        has_gpus = any(node.get("GPU") for node in nodes)
        fix = "Ask for less" if has_gpus or not needs.gpus else "Set worker.backend=embedded"
        raise InputError(
            f"The run needs {needs}, and the cluster has {_inventory(nodes)}. {fix}, or add nodes."
        )


def _live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _inventory(nodes: list[Resources]) -> str:
    kinds = Counter(map(describe, nodes)).most_common()
    return ", ".join(f"{count(number, 'node')} with {kind}" for kind, number in kinds)


def _log_store(job: str) -> Path:
    return Path(ray._private.worker._global_node.get_logs_dir_path(), log_store_folder(job))


def main(command: str, job: str, release: str = "") -> int:
    try:
        if command == "run":
            check_release(release, "The cluster")
        ray.init(namespace=job, logging_level=logging.ERROR)
        if command == "forget":
            shutil.rmtree(_log_store(Path(job).name), ignore_errors=True)
            return 0
        driver = JobDriver(job)
    except FlashError as error:
        print(redact(f"{REFUSAL}{error}"))
        return 2
    return driver.run().code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

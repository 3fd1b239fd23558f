"""What a job runs on the cluster's nodes, as Ray tasks and actors."""

import json
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

from flash.errors import InputError, first_line
from flash.hardware.cards import VISIBLE
from flash.hardware.machine import CLUSTER_VARIABLE, local_gpus
from flash.remote.host import host, take_secrets
from flash.remote.job_spec import JobResult, JobSpec, check_release
from flash.remote.store import FolderStore, Store, Unreachable, open_store

# A Ray that Flash starts must not take itself for a part of this job.
_JOB_VARIABLES = ("RAY_ADDRESS", "RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_JOB_CONFIG_JSON_ENV_VAR")
# Ray lowers its workers' priority, which their children would inherit.
_FULL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


class HeadStore:
    """A folder on this node, for the other nodes to use."""

    def __init__(self, folder: Path) -> None:
        here = OnNode(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(num_cpus=0, max_concurrency=4, max_restarts=-1)(FolderStore)
        self._actor = actor.options(scheduling_strategy=here).remote(folder)

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return ray.get(getattr(self._actor, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise Unreachable(f"The head's disk cannot be used: {first_line(cause)}") from None

    read = partialmethod(_call, "read")
    write = partialmethod(_call, "write")
    delete = partialmethod(_call, "delete")


@dataclass(frozen=True)
class _ReservedGpu:
    node: str
    card: str
    free_bytes: int


def start_host(
    spec: JobSpec, groups: dict[str, Any], store: Store | str, secrets: Mapping[str, str]
) -> tuple[Any, set[str]]:
    """Returns the task, and the nodes beside its own that it cannot do without."""
    task = ray.remote(max_retries=0, max_calls=1, runtime_env=_FULL_PRIORITY)(_host)
    variables, first = dict(spec.worker.env), next(iter(groups.values()))
    if len(groups) == 1:
        (bundle,), others = first.bundle_specs, set[str]()
        place = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
        place["scheduling_strategy"] = InGroup(first)
        variables |= {} if place["num_gpus"] else {VISIBLE: ""}
    else:
        reserved = _inspect_nodes(spec, list(groups.values()))
        # The plan is made on the leading node, and has to hold for all.
        leader = min(reserved, key=lambda cards: min(card.free_bytes for card in cards))
        others = {cards[0].node for cards in reserved}
        place = {"num_cpus": 0, "scheduling_strategy": OnNode(leader[0].node, soft=False)}
        context = ray.get_runtime_context()
        cluster = {"address": context.gcs_address, "namespace": context.namespace}
        variables[CLUSTER_VARIABLE] = json.dumps(cluster | {"groups": list(groups)})
        variables[VISIBLE] = ",".join(card.card for card in leader)
    return task.options(**place).remote(store, spec.job, variables, dict(secrets)), others


def _host(
    store: Store | str, job: str, variables: dict[str, str], secrets: dict[str, str]
) -> JobResult:
    for name in _JOB_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(variables)
    take_secrets(secrets)
    return host(open_store(store) if isinstance(store, str) else store, job)


def _inspect_nodes(spec: JobSpec, groups: list[Any]) -> list[list[_ReservedGpu]]:
    """Refuses nodes with another Flash, or without the shared folder."""
    marker = Path(spec.worker.shared_folder or "", f".{spec.job}-{os.urandom(4).hex()}")

    def on(group: Any, bundle: int, work: Any, *arguments: object) -> Any:
        task = ray.remote(num_cpus=0, num_gpus=1, max_retries=0)(work)
        return task.options(scheduling_strategy=InGroup(group, bundle)).remote(*arguments)

    try:
        ray.get(on(groups[0], 0, _write_marker, marker))
        try:
            pending = [
                [
                    on(group, n, _inspect_gpu, spec.release, marker)
                    for n in range(group.bundle_count)
                ]
                for group in groups
            ]
            return [ray.get(tasks) for tasks in pending]
        finally:
            ray.get(on(groups[0], 0, _remove_marker, marker))
    except RayTaskError as error:
        raise refusal_of(error, spec) from None


def refusal_of(error: Any, spec: JobSpec) -> InputError:
    if isinstance(error.cause, InputError):
        return error.cause
    return InputError(
        f"A node cannot run this job: {str(error.cause).strip().splitlines()[-1]}\n  Every node "
        f"needs Flash {spec.release}."
    )


def _write_marker(marker: Path) -> None:
    try:
        marker.write_text(socket.gethostname())
    except OSError as error:
        raise _not_shared(marker, f"cannot write to it ({error.strerror})") from None


def _inspect_gpu(release: str, marker: Path) -> _ReservedGpu:
    check_release(release, f"The node {socket.gethostname()}")
    if not marker.is_file():
        raise _not_shared(marker, "does not see a file that another node wrote there")
    if not os.access(marker.parent, os.W_OK):
        raise _not_shared(marker, "cannot write to it")
    context = ray.get_runtime_context()
    free = min((gpu.memory_bytes - gpu.used_bytes for gpu in local_gpus()), default=0)
    return _ReservedGpu(context.get_node_id(), context.get_accelerator_ids()["GPU"][0], free)


def _remove_marker(marker: Path) -> None:
    marker.unlink(missing_ok=True)


def _not_shared(marker: Path, problem: str) -> InputError:
    return InputError(
        f"worker.shared_folder is {marker.parent}, but the node {socket.gethostname()} {problem}. "
        "Mount one file system there on every node."
    )

"""The Ray that this run lives in: a private instance, or on several nodes the cluster itself."""

import json
import os
import socket
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.device import get_device_name

from flash.backends.environment import environment_for_every_node
from flash.engines.patches import free_ray_agent_port, skip_ray_dashboard
from flash.errors import RunError
from flash.hardware.machine import CLUSTER_VARIABLE
from flash.plan.rules import RAY_CPUS_PER_GPU
from flash.runs.job import Job


def start_ray(job: Job, config: DictConfig) -> None:
    if job.config.worker.nodes > 1:
        join_cluster(job)
        return
    skip_ray_dashboard()
    free_ray_agent_port()
    options: Any = OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True)
    options["runtime_env"] = {key: value for key, value in options["runtime_env"].items() if value}
    # "local" never joins a cluster that happens to be running on this machine.
    own = {"address": "local", "include_dashboard": False, "_temp_dir": str(job.scratch / "ray")}
    ray.init(**own | options)


def join_cluster(job: Job) -> None:
    cluster = json.loads(os.environ[CLUSTER_VARIABLE])
    variables = job.config.worker.env | environment_for_every_node()
    # The namespace is this run's own, so verl's fixed actor names cannot meet another run's.
    ray.init(
        cluster["address"], namespace=cluster["namespace"], runtime_env={"env_vars": variables}
    )


def start_workers(job: Job, config: DictConfig, worker_class: type) -> RayWorkerGroup:
    worker = RayClassWithInitArgs(
        ray.remote(worker_class), config=config.actor_rollout_ref, job=job
    )
    return place_workers(job, worker)


def place_workers(job: Job, worker: RayClassWithInitArgs) -> RayWorkerGroup:
    nodes, master = job.config.worker.nodes, {}
    pool = RayResourcePool([job.plan.gpus // nodes] * nodes, max_colocate_count=RAY_CPUS_PER_GPU)
    if nodes > 1:
        # The GPUs that the plan was made for. verl picks a free port on the first node.
        names = json.loads(os.environ[CLUSTER_VARIABLE])["groups"]
        pool.pgs = [ray.util.get_placement_group(name) for name in names]
    else:
        _check_cards(job.plan.gpus)
        # Left to itself, verl imports itself in one more process just to pick these.
        master = {"master_addr": "127.0.0.1", "master_port": str(_free_port())}
    return RayWorkerGroup(pool, worker, device_name=get_device_name(), **master)


def _check_cards(gpus: int) -> None:
    """verl would wait for ever."""
    if (found := int(ray.cluster_resources().get("GPU", 0))) < gpus:
        raise RunError(f"Ray finds {found} of the {gpus} GPUs. Run 'flash doctor'.", "bad_config")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

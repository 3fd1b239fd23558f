"""The private Ray instance that this run lives in."""

import socket
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup, ResourcePoolManager
from verl.utils.device import get_device_name

from flash.backends.verl.child.patches import skip_ray_dashboard
from flash.plan.rules import RAY_CPUS_PER_GPU
from flash.training.job import Job


def start_ray(job: Job, config: DictConfig) -> None:
    skip_ray_dashboard()
    options: Any = OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True)
    options["runtime_env"] = {key: value for key, value in options["runtime_env"].items() if value}
    # "local" never joins a cluster that happens to be running on this machine.
    own = {"address": "local", "include_dashboard": False, "_temp_dir": str(job.scratch / "ray")}
    ray.init(**own | options)


def start_workers(job: Job, config: DictConfig, worker_class: type) -> RayWorkerGroup:
    pools = ResourcePoolManager({"actor": [job.plan.gpus]}, {}, RAY_CPUS_PER_GPU)
    pools.create_resource_pool()
    return RayWorkerGroup(
        resource_pool=pools.resource_pool_dict["actor"],
        ray_cls_with_init=RayClassWithInitArgs(
            ray.remote(worker_class), config=config.actor_rollout_ref, job=job
        ),
        device_name=get_device_name(),
        # Left to itself, verl imports itself in one more process just to pick these.
        master_addr="127.0.0.1",
        master_port=str(_free_port()),
    )


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])

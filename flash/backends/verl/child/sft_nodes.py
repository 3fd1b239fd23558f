"""SFT on several nodes: Ray starts the ranks that torchrun starts on one."""

import ray
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs

from flash.backends.verl.child import cluster
from flash.backends.verl.child.sft import LoraSftTrainer
from flash.errors import Stopped
from flash.runs.events import Events
from flash.runs.job import Job
from flash.runs.stacks import register_stack_dump


class SftRank(Worker):
    def fit(self, job: Job) -> bool:
        """Returns whether it was asked to stop."""
        register_stack_dump(job.run)
        try:
            LoraSftTrainer(job).fit()
        except Stopped:
            return True
        return False


def fit_across_nodes(job: Job, events: Events) -> None:
    cluster.join_cluster(job)
    ranks = cluster.place_workers(job, RayClassWithInitArgs(ray.remote(SftRank)))
    events.phase("loading the trainer")
    pending = ranks.execute_all_async("fit", job)
    # In the order that they end, since the others would wait for one that has failed or stopped.
    while pending:
        (ended,), pending = ray.wait(pending)
        if ray.get(ended):
            raise Stopped

"""The verl child's first process: the whole run on one GPU, else Ray's driver or an SFT rank."""

import os
import sys

from flash.backends.launch import EVENTS_VARIABLE
from flash.runs.child import run_supervised
from flash.runs.events import Events
from flash.training.handover import await_job
from flash.training.job import Job
from flash.training.loop import train

# What torchrun or Ray would set. Port 0 is any free one.
LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
LONE_RANK |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
# Under Ray, vLLM is imported later, while the workers start.
PRELOADS = {"sft": ["sft"], "lone": ["lone_backend", "lone_server"], "ray": ["backend"]}


def work(job: Job, events: Events) -> None:
    os.environ[EVENTS_VARIABLE] = str(job.run.events_file)
    events.phase("starting verl")
    if job.algorithm == "sft" and job.config.worker.nodes > 1:
        from flash.backends.verl.child.sft_nodes import fit_across_nodes

        fit_across_nodes(job, events)
    elif job.algorithm == "sft":
        from flash.backends.verl.child.sft import LoraSftTrainer

        os.environ.update(LONE_RANK if job.plan.gpus == 1 else {})
        events.phase("loading the trainer")
        LoraSftTrainer(job).fit()
    elif job.plan["single_process"]:
        from flash.backends.verl.child.lone_backend import LoneBackend

        os.environ.update(LONE_RANK)
        train(job, lambda chat: LoneBackend(job, events, chat), events)
    else:
        from flash.backends.verl.child.backend import VerlBackend

        train(job, lambda _: VerlBackend(job, events), events)


if __name__ == "__main__":
    job = await_job(sys.argv[1], [f"{__package__}.{name}" for name in PRELOADS[sys.argv[2]]])
    run_supervised(lambda events: work(job, events), job.run)

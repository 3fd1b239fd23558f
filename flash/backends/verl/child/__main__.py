"""The verl child's first process: Ray's driver, or in SFT one rank."""

import os
import sys

from flash.backends.launch import EVENTS_VARIABLE
from flash.runs.child import run_supervised
from flash.runs.events import Events
from flash.training.handover import await_job
from flash.training.job import Job
from flash.training.loop import train


def work(job: Job, events: Events) -> None:
    os.environ[EVENTS_VARIABLE] = str(job.run.events_file)
    if job.algorithm == "sft":
        if job.plan.gpus == 1:
            # What torchrun would set, without its seconds of start-up. Port 0 is any free one.
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        events.phase("loading the trainer")
        from flash.backends.verl.child.sft import LoraSftTrainer

        LoraSftTrainer(job).fit()
        return
    events.phase("starting Ray and verl")
    from flash.backends.verl.child.backend import VerlBackend

    train(job, lambda _: VerlBackend(job, events), events)


if __name__ == "__main__":
    modules = ["sft"] if sys.argv[2] == "sft" else ["backend", "server"]
    job = await_job(sys.argv[1], [f"{__package__}.{name}" for name in modules])
    run_supervised(lambda events: work(job, events), job.run)

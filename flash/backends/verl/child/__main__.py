"""The verl child's first process: Ray's driver, or in SFT one rank."""

import sys

from flash.runs.child import run_supervised
from flash.runs.events import Events
from flash.training.job import Job
from flash.training.loop import train


def work(job: Job, events: Events) -> None:
    if job.algorithm == "sft":
        events.phase("loading the trainer")
        from flash.backends.verl.child.sft import LoraSftTrainer

        LoraSftTrainer(job).fit()
        return
    events.phase("starting Ray and verl")
    from flash.backends.verl.child.backend import VerlBackend

    train(job, lambda _: VerlBackend(job, events), events)


if __name__ == "__main__":
    job = Job.load(sys.argv[1])
    run_supervised(lambda events: work(job, events), job.run)

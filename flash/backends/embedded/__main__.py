"""The embedded backend's process."""

import sys

from flash.runs.events import Events
from flash.runs.job import Job
from flash.training.child import run_supervised
from flash.training.handover import await_job
from flash.training.loop import train


def work(job: Job, events: Events) -> None:
    events.phase("loading the model")
    from flash.backends.embedded.backend import EmbeddedBackend

    train(job, lambda chat: EmbeddedBackend(job, chat), events)


if __name__ == "__main__":
    job = await_job(sys.argv[1], ["flash.backends.embedded.backend"])
    run_supervised(lambda events: work(job, events), job.run)

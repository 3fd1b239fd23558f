"""`flash train`."""

import time
from contextlib import nullcontext

from flash.cli.output import complain, console, duration, say, short_path
from flash.cli.plan import print_headline, print_plan
from flash.cli.progress import Progress
from flash.cli.runs import print_evaluations
from flash.config.load import LoadedConfig
from flash.runs.catalog import summarize
from flash.workers.inputs import check_reward, reward_pool, scratch_folder
from flash.workers.local import backend_standing_by, execute, make_job
from flash.workers.planning import plan_run


def run_training(loaded: LoadedConfig, dry_run: bool) -> None:
    started = time.monotonic()
    with (
        scratch_folder() as scratch,
        nullcontext() if dry_run else backend_standing_by(loaded, scratch),
    ):
        with reward_pool(loaded) as rewards:
            planned = plan_run(loaded, scratch, will_train=not dry_run)
            if rewards and planned.inputs.data:
                check_reward(rewards, planned.inputs.data)
        if dry_run:
            print_plan(planned)
            return
        print_headline(planned)
        with console.status("fetching the weights"):
            job = make_job(planned, scratch)
        say(f"Run: {short_path(job.run.path)}")
        try:
            with Progress(job.algorithm, job.steps) as progress:
                execute(job, planned, progress.observe)
        except KeyboardInterrupt:
            complain(f"Cancelled. What was done so far is in {short_path(job.run.path)}.")
            raise
    say(f"\nDone in {duration(time.monotonic() - started)}.", "bold green")
    print_evaluations(summarize(job.run))
    say(f"Adapter: {short_path(job.run.adapter)}")

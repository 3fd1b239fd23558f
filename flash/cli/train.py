"""`flash train` and `flash runs resume`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from flash.cli.detach import is_detached, leave_the_terminal
from flash.cli.output import (
    complain,
    console,
    duration,
    print_json,
    say,
    short_path,
    speak_aside,
    warn,
)
from flash.cli.plan import print_headline, print_plan
from flash.cli.progress import Progress
from flash.cli.runs import print_evaluations, print_outcome
from flash.config.load import LoadedConfig
from flash.config.rules import secret_variables
from flash.errors import RunError
from flash.redact import keep_secret
from flash.runs.catalog import summarize
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.runs.supervisor import Observer
from flash.training.job import Job
from flash.workers.inputs import scratch_folder
from flash.workers.local import backend_standing_by, execute, make_job
from flash.workers.planning import PlannedRun, plan_run
from flash.workers.resume import Resumption
from flash.workers.trials import check_pools, trial_pools

_WORTH_RESUMING = ("out_of_memory", "hang", "infrastructure", "disk_full", "user_code")


def run_training(loaded: LoadedConfig, dry_run: bool) -> None:
    started = time.monotonic()
    with _planned(loaded, dry_run) as (planned, fetch):
        if dry_run:
            print_plan(planned)
            return
        print_headline(planned)
        job = fetch()
        say(f"Run: {short_path(job.run.path)}")
        _watch(job, partial(execute, job, planned), started)


def resume_training(
    run: RunDirectory, step: int | None, assignments: list[str], as_json: bool
) -> None:
    started = time.monotonic()
    run.record()  # Another release's run is refused before anything is written into it.
    with speak_aside() if as_json else nullcontext(), run.own():
        resumption = Resumption(run, step, assignments)
        if resumption.is_finished() or not _resume(resumption, started, as_json):
            say(f"{run.path.name} has already finished.")
            say(f"To train on: flash runs resume {short_path(run.path)} {resumption.to_extend()}")
    if as_json:
        print_json(summarize(run))


def _resume(resumption: Resumption, started: float, as_json: bool) -> bool:
    """Returns whether there was anything to do."""
    with _planned(resumption.loaded) as (planned, fetch):
        if resumption.is_finished(planned.inputs.steps):
            return False
        job = fetch()
        resumption.check(job, planned)
        print_headline(planned)
        say(f"Resuming {short_path(job.run.path)} from step {resumption.step}")
        _watch(job, partial(resumption.execute, job, planned), started, as_json)
    return True


@contextmanager
def _planned(
    loaded: LoadedConfig, dry_run: bool = False
) -> Iterator[tuple[PlannedRun, Callable[[], Job]]]:
    """The plan, and what fetches the weights to make it a job."""

    def fetch() -> Job:
        with console.status("fetching the weights"):
            return make_job(planned, scratch)

    for variable in secret_variables(loaded.config):
        keep_secret(variable)
    with (
        scratch_folder() as scratch,
        nullcontext() if dry_run else backend_standing_by(loaded, scratch),
    ):
        with trial_pools(loaded) as pools:
            planned = plan_run(loaded, scratch, will_train=not dry_run)
            check_pools(pools, loaded, planned.inputs)
        yield planned, fetch


def _watch(
    job: Job, work: Callable[[Observer], None], started: float, as_json: bool = False
) -> None:
    path = short_path(job.run.path)
    try:
        if is_detached():
            work(partial(_detach_once_started, job.run, as_json))
        else:
            with Progress(job.algorithm, job.steps) as progress:
                work(progress.observe)
    except KeyboardInterrupt:
        saved = max(job.run.checkpoint_steps(), default=0)
        complain(
            f"Cancelled. What was done so far is in {path}.\n"
            f"To go on from step {saved}: flash runs resume {path}"
        )
        raise
    except RunError as error:
        if error.kind in _WORTH_RESUMING:
            raise RunError(f"{error}\nTo go on: flash runs resume {path}", error.kind) from None
        raise
    summary = summarize(job.run)
    say(f"\nDone in {duration(time.monotonic() - started)}.", "bold green")
    print_outcome(summary)
    print_evaluations(summary)
    say(f"Adapter: {short_path(job.run.adapter)}")


def _detach_once_started(run: RunDirectory, as_json: bool, record: Record) -> None:
    if record["event"] == "warning":
        warn(record["message"])
    elif record["event"] == "started":
        path = short_path(run.path)
        say(f"Running in the background.\n  flash runs logs {path} --follow")
        say(f"  flash runs cancel {path}")
        if as_json:
            print_json(summarize(run))
        leave_the_terminal()

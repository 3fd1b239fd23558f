"""`flash train` and `flash runs resume`."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from flash.cli.detach import is_detached, leave_the_terminal
from flash.cli.output import console, print_json, say, short_path, speak_aside, warn
from flash.cli.plan import print_headline, print_plan, show_plan
from flash.cli.progress import Progress
from flash.cli.runs import print_detached, print_done, print_stopped, with_advice
from flash.config.load import LoadedConfig
from flash.config.rules import keep_secrets
from flash.errors import RunError
from flash.launch.inputs import scratch_folder
from flash.launch.local import backend_standing_by, execute, make_job
from flash.launch.planning import PlannedRun, plan_run
from flash.launch.resume import Resumption
from flash.launch.trials import check_pools, trial_pools
from flash.remote.hosting import host_folder
from flash.runs.catalog import summarize
from flash.runs.directory import RunDirectory
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.supervision.supervisor import Observer


def run_training(loaded: LoadedConfig, dry_run: bool) -> None:
    if loaded.config.worker.place == "local":
        train_here(loaded, dry_run)
    elif dry_run:
        show_plan(loaded, as_json=False)
    else:
        from flash.cli.remote import train_remotely

        train_remotely(loaded)


def train_here(loaded: LoadedConfig, dry_run: bool = False) -> None:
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
    with speak_aside() if as_json else nullcontext():
        with run.own():
            resumption = Resumption(run, step, assignments)
            if resumption.is_finished():
                has_gone_on = False
            elif resumption.loaded.config.worker.place == "local":
                has_gone_on = _resume(resumption, started, as_json)
            else:
                from flash.cli.remote import resume_remotely

                has_gone_on = resume_remotely(run, resumption, step)
        if not has_gone_on:
            say(f"{run.path.name} has already finished.")
            say(f"To train on: flash runs resume {short_path(run.path)} {resumption.to_extend()}")
        elif resumption.loaded.config.worker.place != "local":
            from flash.cli.remote import follow

            follow(run, started)
    if as_json:
        print_json(summarize(run))


def resume_here(
    run: RunDirectory, step: int | None, assignments: list[str], config_file: Path | None = None
) -> None:
    """On a remote worker, for which the config's `worker` means this machine."""
    with run.own():
        _resume(Resumption(run, step, assignments, config_file), time.monotonic(), as_json=False)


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

    keep_secrets(loaded.config)
    with (
        _scratch(loaded) as scratch,
        nullcontext() if dry_run else backend_standing_by(loaded, scratch, warn),
    ):
        with trial_pools(loaded) as pools:
            planned = plan_run(loaded, scratch, will_train=not dry_run)
            check_pools(pools, loaded, planned.inputs)
        yield planned, fetch


def _scratch(loaded: LoadedConfig) -> AbstractContextManager[Path]:
    if (folder := host_folder()) and loaded.config.worker.nodes > 1:
        return nullcontext(Path(mkdtemp(dir=folder)))  # Every node has to see it.
    return scratch_folder()


def _watch(
    job: Job, work: Callable[[Observer], None], started: float, as_json: bool = False
) -> None:
    try:
        if is_detached():
            work(partial(_detach_once_started, job.run, as_json))
        else:
            with Progress(job.algorithm, job.steps) as progress:
                work(progress.observe)
    except KeyboardInterrupt:
        print_stopped(job.run)
        raise
    except RunError as error:
        # On a remote worker, the command that follows the run gives the advice.
        raise (error if host_folder() else with_advice(error, job.run)) from None
    print_done(job.run, started)


def _detach_once_started(run: RunDirectory, as_json: bool, record: Record) -> None:
    if record["event"] == "warning":
        warn(record["message"])
    elif record["event"] == "started":
        say("Running in the background.")
        print_detached(run)
        if as_json:
            print_json(summarize(run))
        leave_the_terminal()

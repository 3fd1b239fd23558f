"""`flash runs`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from flash import launch
from flash.cli.arguments import AsJson, Run, run_argument
from flash.config import RUNS_FOLDER
from flash.config.algorithms import algorithm_spec
from flash.display.observer import ConsoleObserver
from flash.display.output import errors, number, print_json, say, table, warn
from flash.display.results import print_evaluations, print_outcome, up_to_the_adapter
from flash.errors import InputError
from flash.launch.advice import resume_command, short_path
from flash.remote.current import bring_all_up_to_date, find_current_run
from flash.report.page import SAMPLE_MEGABYTES, write_report
from flash.runs.catalog import find_running, list_runs, summarize
from flash.runs.jsonl import Record

_COMMITS = {"revision": "Model's commit", "teacher_revision": "Teacher's commit"}


def show_runs(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Default: runs")] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder, newest first."""
    if folder is not None and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the one that holds your runs.")
    bring_all_up_to_date(folder or RUNS_FOLDER, warn)
    runs = list_runs(folder or RUNS_FOLDER)
    if as_json:
        print_json(runs)
    elif runs:
        table(map(_row, runs), ("Run", "State", "Steps", "Held-out", "Started", "Model"))
    else:
        say(f"There are no runs in {short_path(folder or RUNS_FOLDER)}.")


def show_run(name: Run = None, as_json: AsJson = False) -> None:
    """Show one run's state and results."""
    run = summarize(find_current_run(name, warn))
    if as_json:
        print_json(run)
        return
    say(f"{run['name']}: {run['state']}", "bold")
    rows = [
        ("Training", f"{run['algorithm']} of {run['model']}, on the {run['backend']} backend"),
        *((label, run[key]) for key, label in _COMMITS.items() if run.get(key)),
        ("Started", _started(run)),
        ("Steps", f"{run['step']} of {run['steps']}"),
    ]
    if handle := run["remote"]:
        place = handle["address"] if handle["kind"] == "ray" else "SkyPilot"
        rows.append(("Worker", ", ".join(filter(None, [place, handle["job"], handle["note"]]))))
        rows += [("Storage", handle["storage"])] * bool(handle["storage"])
    if last := run["last_step"]:
        rows.append(("Step time", f"{run['median_step_seconds']:.2f} s (median)"))
        metric = algorithm_spec(run["algorithm"]).metric
        rows.append(("Last step", f"{metric.label} {number(last[metric.key])}"))
    rows += [
        ("Checkpoints", ", ".join(f"step-{step}" for step in run["checkpoints"]) or "none"),
        ("Adapter", short_path(run["adapter"]) if run["adapter"] else "none"),
        ("Log", short_path(run["log"])),
    ]
    table(rows)
    _print_attempts(run.get("attempts", []))
    print_outcome(run)
    print_evaluations(run)
    for warning in run["warnings"]:
        say(f"warning: {warning}", "yellow")
    if run.get("error"):
        kind = f" ({run['failure']})" if run.get("failure") else ""
        say(f"error{kind}: {run['error']}", "red")
    # A job can end without touching the record, as when the worker refuses a resume.
    said = handle["ending"]["message"] if handle and handle["ending"] else ""
    if said and not (run.get("error") and run["error"].partition("\n")[0][:40] in said):
        say(f"the worker's last word: {said}", "red")


def show_report(
    names: Annotated[
        list[str] | None,
        run_argument(metavar="[RUN]...", help="Default: the newest. Several are overlaid."),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: report.html in the run, or for several, here."),
    ] = None,
    samples_mb: Annotated[
        float, typer.Option(help="Room for completions. 0 leaves them out.")
    ] = SAMPLE_MEGABYTES,
    as_json: AsJson = False,
) -> None:
    """Write a run's curves, plan and completions as one HTML file."""
    path = write_report(names or [], to, samples_mb, warn)
    size = path.stat().st_size
    if as_json:
        print_json({"path": str(path), "bytes": size})
    else:
        say(f"Wrote {short_path(path)} ({size / 1e6:.2f} MB). Open it in a browser.")


def cancel_run(
    name: Annotated[
        str | None, run_argument(help="A directory or name. Default: the one running.")
    ] = None,
    at_once: Annotated[bool, typer.Option("--now", help="Do not wait for a checkpoint.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save a run and stop it. Returns when its processes have ended."""
    if name is None:
        bring_all_up_to_date(RUNS_FOLDER, lambda _: None)
    run = find_running(name)
    if was_running := run.is_owned():
        with errors.status("stopping" if at_once else "saving, and then stopping"):
            launch.cancel(run, at_once, ConsoleObserver())
    summary = summarize(run)
    if as_json:
        print_json(summary)
    elif was_running and summary["state"] == "cancelled":
        saved = max(summary["checkpoints"], default=0)
        say(f"Cancelled. To go on from step {saved}: {resume_command(run)}")
    else:
        say(f"{summary['name']} is not running: its state is {summary['state']}.")


def _print_attempts(attempts: list[Record]) -> None:
    if len(attempts) < 2:
        return
    rows = []
    for index, attempt in enumerate(attempts, 1):
        changed = (f"{n} {c['from']} -> {c['to']}" for n, c in attempt.get("changes", {}).items())
        ending = attempt.get("failure") or attempt["state"]
        rows.append((index, attempt.get("from_step", 0), ending, ", ".join(changed)))
    table(rows, ("Attempt", "From step", "Outcome", "Changed"))


def _row(run: Record) -> tuple[str, ...]:
    if run["state"] == "unreadable":
        return (run["name"], run["state"], "", "", "", run["error"])
    metric = algorithm_spec(run["algorithm"]).metric
    scores = [number(line[metric.held_out_key]) for line in up_to_the_adapter(run)]
    held_out = f"{metric.label} {' -> '.join(scores[:1] + scores[1:][-1:])}" if scores else ""
    steps = f"{run['step']}/{run['steps']}"
    return (run["name"], run["state"], steps, held_out, _started(run), Path(run["model"]).name)


def _started(run: Record) -> str:
    return f"{datetime.fromisoformat(run['created']).astimezone():%Y-%m-%d %H:%M}"

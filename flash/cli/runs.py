"""`flash runs`."""

import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from flash.cli.output import (
    HEADLINES,
    complain,
    duration,
    errors,
    number,
    print_json,
    say,
    short_path,
    table,
    warn,
)
from flash.config import RUNS_FOLDER
from flash.errors import InputError, RunError
from flash.remote.current import bring_all_up_to_date, find_current_run
from flash.runs.catalog import find_running, list_runs, summarize
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record

_WORTH_RESUMING = ("out_of_memory", "hang", "infrastructure", "disk_full", "user_code")
_COMMITS = {"revision": "Model's commit", "teacher_revision": "Teacher's commit"}


def show_runs(folder: Path | None, as_json: bool) -> None:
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


def show_run(name: str | None, as_json: bool) -> None:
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
        metric, label = HEADLINES[run["algorithm"]]
        rows.append(("Last step", f"{label} {number(last[metric])}"))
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


def cancel_run(name: str | None, at_once: bool, as_json: bool) -> None:
    from flash.supervision.stopping import cancel

    if name is None:
        bring_all_up_to_date(RUNS_FOLDER, lambda _: None)
    run = find_running(name)
    if was_running := run.is_owned():
        with errors.status("stopping" if at_once else "saving, and then stopping"):
            (_cancel_remotely if run.is_away() else cancel)(run, at_once)
    summary = summarize(run)
    if as_json:
        print_json(summary)
    elif was_running and summary["state"] == "cancelled":
        saved = max(summary["checkpoints"], default=0)
        say(f"Cancelled. To go on from step {saved}: flash runs resume {short_path(run.path)}")
    else:
        say(f"{summary['name']} is not running: its state is {summary['state']}.")


def _cancel_remotely(run: RunDirectory, at_once: bool) -> None:
    from flash.remote.monitor import JobMonitor
    from flash.remote.store import Unreachable

    monitor = JobMonitor(run)
    with suppress(Unreachable):
        if monitor.refresh():
            return
    try:
        monitor.stop(at_once)
    except Unreachable as error:
        if not at_once:
            advice = "If the worker is gone for good, --now gives the run up."
            raise Unreachable(f"{error}\nThe run is not cancelled. {advice}") from None
        monitor.abandon()
        warn(f"{error}\nThe job {monitor.handle.job} is given up here, but may still be running.")
    monitor.wait(complain)


def print_done(run: RunDirectory, started: float) -> None:
    summary = summarize(run)
    say(f"\nDone in {duration(time.monotonic() - started)}.", "bold green")
    print_outcome(summary)
    print_evaluations(summary)
    say(f"Adapter: {short_path(run.adapter)}")


def print_stopped(run: RunDirectory) -> None:
    path, saved = short_path(run.path), max(run.checkpoint_steps(), default=0)
    complain(
        f"Cancelled. What was done so far is in {path}.\n"
        f"To go on from step {saved}: flash runs resume {path}"
    )


def print_detached(run: RunDirectory) -> None:
    path = short_path(run.path)
    say(f"  flash runs logs {path} --follow\n  flash runs cancel {path}")


def with_advice(error: RunError, run: RunDirectory) -> RunError:
    if error.kind not in _WORTH_RESUMING:
        return error
    return RunError(f"{error}\nTo go on: flash runs resume {short_path(run.path)}", error.kind)


def print_outcome(run: Record) -> None:
    if run.get("stopped_by"):
        say(f"Stopped at step {run['step']} of {run['steps']}, by {run['stopped_by']}.")
    if run.get("adapter_step") not in (None, run["step"]):
        say(f"The adapter is step {run['adapter_step']}'s, which had the best held-out result.")


def print_evaluations(run: Record) -> None:
    evaluations, (metric, label) = _up_to_the_adapter(run), HEADLINES[run["algorithm"]]
    if not evaluations:
        return
    say(f"Held-out {label}: {_change(evaluations, f'eval_{metric}')}", "bold")
    for line in evaluations[:1] + evaluations[1:][-1:]:
        lost = line.get("eval_rollouts_missing", 0)
        if missing := lost + line.get("eval_unscored", 0) + line.get("eval_reward_errors", 0):
            rows = line["eval_completions"] + lost
            say(f"  at step {line['step']}, {rows - missing} of {rows} rows were scored", "yellow")
    others = [
        key
        for key in evaluations[0] | evaluations[-1]
        if key.partition("/")[0] == "eval_reward" and key != f"eval_{metric}"
    ]
    names = (key.removeprefix("eval_").removeprefix("reward/") for key in others)
    table((f"  {name}", _change(evaluations, key)) for name, key in zip(names, others, strict=True))


def _print_attempts(attempts: list[Record]) -> None:
    if len(attempts) < 2:
        return
    rows = []
    for index, attempt in enumerate(attempts, 1):
        changed = (f"{n} {c['from']} -> {c['to']}" for n, c in attempt.get("changes", {}).items())
        ending = attempt.get("failure") or attempt["state"]
        rows.append((index, attempt.get("from_step", 0), ending, ", ".join(changed)))
    table(rows, ("Attempt", "From step", "Outcome", "Changed"))


def _up_to_the_adapter(run: Record) -> list[Record]:
    """With early stopping the adapter is not the last step's, and "after" has to be true of it."""
    last = run.get("adapter_step") or run["step"]
    return [line for line in run["evaluations"] if line["step"] <= last]


def _change(evaluations: list[Record], key: str) -> str:
    before, after = (number(line.get(key)) for line in (evaluations[0], evaluations[-1]))
    return f"{before} before" + f", {after} after" * (len(evaluations) > 1)


def _row(run: Record) -> tuple[str, ...]:
    if run["state"] == "unreadable":
        return (run["name"], run["state"], "", "", "", run["error"])
    metric, label = HEADLINES[run["algorithm"]]
    scores = [number(line[f"eval_{metric}"]) for line in _up_to_the_adapter(run)]
    held_out = f"{label} {' -> '.join(scores[:1] + scores[1:][-1:])}" if scores else ""
    steps = f"{run['step']}/{run['steps']}"
    return (run["name"], run["state"], steps, held_out, _started(run), Path(run["model"]).name)


def _started(run: Record) -> str:
    return f"{datetime.fromisoformat(run['created']).astimezone():%Y-%m-%d %H:%M}"

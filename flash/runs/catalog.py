"""Finds runs, and sums one up."""

from datetime import datetime
from itertools import count
from pathlib import Path
from statistics import median

from flash.config import RUNS_FOLDER
from flash.errors import InputError, suggest
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Follower, Record


def new_run(algorithm: str) -> RunDirectory:
    """Claims a fresh name under ./runs."""
    name = f"{algorithm}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (RUNS_FOLDER.absolute() / (f"{name}-{n}" if n > 1 else name) for n in count(1))
    while True:
        try:
            (path := next(paths)).mkdir(parents=True)
            return RunDirectory(path)
        except OSError as error:
            if not path.exists():
                raise InputError(
                    f"{path}: cannot be made ({error.strerror}). Set 'output' to another folder."
                ) from None


def list_runs(folder: Path = RUNS_FOLDER) -> list[Record]:
    """Summaries, newest first. A run that cannot be read is listed with the reason."""
    summaries = []
    for record_file in folder.absolute().glob("*/run.json"):
        path = record_file.parent
        try:
            summaries.append(summarize(RunDirectory(path)))
        except InputError as error:
            unreadable = {"state": "unreadable", "error": str(error)}
            summaries.append({"name": path.name, "path": str(path), **unreadable})
    return sorted(summaries, key=lambda summary: summary.get("created", ""), reverse=True)


def find_run(name: str | None) -> RunDirectory:
    """By directory, by name under ./runs, or as RUN/step-N. Without a name, the newest there."""
    if name is None:
        if runs := list_runs():
            return RunDirectory(Path(runs[0]["path"]))
        raise InputError("There are no runs in ./runs. Name a run's directory.")
    for path in (Path(name), RUNS_FOLDER / name):
        if (path / "run.json").is_file():
            return RunDirectory(path.resolve())
        if (path.parent / "checkpoints" / path.name).is_dir():
            return RunDirectory(path.parent.resolve())
    names = [path.parent.name for path in RUNS_FOLDER.glob("*/run.json")]
    advice = suggest(name, names, "'flash runs list' shows those in ./runs.")
    raise InputError(f"There is no run '{name}'. {advice}")


def summarize(run: RunDirectory) -> Record:
    record, metrics = run.record(), run.metrics()
    if missing := {"algorithm", "model", "backend", "steps", "created"} - record.keys():
        raise InputError(f"{run.record_file}: is damaged; it has no '{min(missing)}'.")
    steps = [line for line in metrics if "loss" in line]
    events = Follower(run.events_file).read()
    return record | {
        "name": run.path.name,
        "path": str(run.path),
        "step": steps[-1]["step"] if steps else 0,
        "last_step": steps[-1] if steps else None,
        "median_step_seconds": median(line["step_seconds"] for line in steps) if steps else None,
        "evaluations": [line for line in metrics if "loss" not in line],
        "warnings": [event["message"] for event in events if event["event"] == "warning"],
        "checkpoints": run.checkpoint_steps(),
        "adapter": str(run.adapter) if run.adapter.is_dir() else None,
        "log": str(run.log_file),
    }

"""Times a sweep of learning rates, beside the same runs made cold and on a warm worker.

python -m benchmarks.sweep train.jsonl [key=value ...] [--sides shared cold warm]
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import mkdtemp
from typing import Any

from benchmarks.learning import phase_spans
from benchmarks.workloads import MEDIUM_MODEL, ROOT, TASKS, Bench
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Follower, Record
from flash.runs.setup import read_plan

RATES = "2e-5,5e-5,1e-4,2e-4"
HELD_OUT_ROWS = 128
SIDES = ("shared", "cold", "warm")
MEDIANS = ("step_seconds", "generate_seconds", "update_seconds", "completion_tokens")


def flash(*words: object) -> str:
    command = [sys.executable, "-m", "flash", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT).stdout


def write_config(bench: Bench, steps: int, completion_tokens: int = 400) -> Path:
    """For the bench's small model, in a new folder."""
    bench.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(mkdtemp(prefix="sweep-", dir=bench.folder))
    task = replace(TASKS["small"], steps=steps, completion_tokens=completion_tokens)
    config = bench.flash_config(task, folder / "runs")
    config["data"]["eval_fraction"], config["eval"] = 0.05, {"max_rows": HELD_OUT_ROWS}
    config["train"]["eval_every"] = 0
    (folder / "flash.json").write_text(json.dumps(config))
    return folder / "flash.json"


def time_spent(runs: list[list[Record]], started: float, ended: float) -> dict[str, float]:
    """From each run's events. A moment counts as training if any run trains, or else as
    evaluating if any does. The rest is starting and ending."""
    spans = [span for events in runs for span in phase_spans(events)]
    spent: dict[str, float] = dict.fromkeys(("training", "evaluating", "other"), 0.0)
    for start, end in pairwise(sorted({started, ended, *(t for one in spans for t in one[:2])})):
        phases = {phase for since, until, phase in spans if since <= start < until}
        spent[next((name for name in spent if name in phases), "other")] += end - start
    return {name: round(seconds, 1) for name, seconds in spent.items()}


def timed_sweep(config: Path, *words: str) -> dict[str, Any]:
    started = time.time()
    result = json.loads(flash("sweep", "grpo", config, *words, "--json"))
    ended, runs, events = time.time(), [], []
    for point in result["runs"]:
        run = RunDirectory(Path(point["path"]))
        if point["state"] != "succeeded":
            raise SystemExit(f"{run.path}: {point['state']}. {point['error']}")
        steps, plan = run.metrics("train"), read_plan(run)
        events.append(Follower(run.events_file).read())
        runs.append(
            {key: point[key] for key in ("values", "state", "score")}
            | {name: round(median(line[name] for line in steps), 3) for name in MEDIANS}
            | {
                "rollout_kl": fmean(line["rollout_kl"] for line in steps if "rollout_kl" in line),
                "attempts": len(run.record()["attempts"]),
                "slots": plan["settings"]["max_num_seqs"]["value"],
                "gpu": plan["gpu"],
            }
        )
    spent = time_spent(events, started, ended)
    return {"seconds": round(ended - started, 1), "spent": spent, "runs": runs}


def measure(side: str, config: Path, rates: str, settings: list[str]) -> dict[str, Any]:
    words = [f"train.learning_rate={rates}", *settings]
    words += ["--in-turn"] * (side != "shared")
    if side != "warm":
        return timed_sweep(config, *words)
    flash("worker", "start", config, *settings)  # Not timed.
    try:
        return timed_sweep(config, *words)
    finally:
        flash("worker", "stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Bench.add_arguments(parser)
    parser.add_argument("settings", nargs="*", help="key=value, for every run")
    parser.set_defaults(small_model=MEDIUM_MODEL)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--reward", default="gsm8k")
    parser.add_argument("--rates", default=RATES)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/sweep.json")
    options = parser.parse_intermixed_args()
    setup = {"model": options.small_model, "steps": options.steps, "rates": options.rates}
    settings = setup["settings"] = [f"environment={options.reward}", *options.settings]
    earlier = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    results = earlier if earlier.get("setup") == setup else {"setup": setup}
    for side in options.sides:
        config = write_config(Bench.of(options), options.steps)
        results[side] = measure(side, config, options.rates, settings)
        options.results.write_text(json.dumps(results, indent=2) + "\n")
        print(side, json.dumps(results[side], indent=2))
    for side in (side for side in SIDES[1:] if side in results and "shared" in results):
        ratio = results[side]["seconds"] / results["shared"]["seconds"]
        print(f"{side}: {results[side]['seconds']} s, {ratio:.2f} times the shared sweep's")


if __name__ == "__main__":
    main()

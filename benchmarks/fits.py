"""Shows what fits on which card, by whole GRPO steps at full length.

    python -m benchmarks.fits train.jsonl [key=value ...] [--rows 8b-16gib ...]

Each row takes the plan for its card, while the rest of the real card is held. A run that lacks
memory fails: it is not planned again. The GPU's peak is what the driver charges to the trainer,
sampled every 100 ms, and the host's is sampled every 500 ms.

Two options save time, and a result that uses one is stored under a name that says so.
`--no-hold` lets rows share the card. A row then fits if its peak is under its card's size, since an
allocator that is never short of memory only keeps more; but the times of rows that ran at once mean
nothing. `--short` keeps the plan and ends each completion early. The cache is allocated whole, and
a run tries a full micro-batch before its first step, so the peak should be the same.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.watch import Watched, log_tail, watch
from benchmarks.workloads import ROOT, SHARE, TASKS, Bench, Task, link_as_copy
from flash.hardware.machine import this_machine
from flash.runs.jsonl import Follower, Record


def _in_4_bits(model: str, card: str, tokens: int, group_size: int) -> Task:
    return Task(model, 1, tokens, {}, 1, group_size, quantization="4bit", card=card)


ROWS = {
    "8b-16gib": _in_4_bits("dense-8b", "rtx4080", 2048, group_size=4),
    "14b-24gib": _in_4_bits("dense-14b", "rtx4090", 2048, group_size=4),
    "8b-24gib-long": _in_4_bits("dense-8b", "rtx4090", 32_000, group_size=2),
    "32b-80gib-long": _in_4_bits("dense-32b", "h100", 16_000, group_size=2),
    "32b-24gib": _in_4_bits("dense-32b", "rtx4090", 1024, group_size=2),
    "4b-24gib": replace(TASKS["real"], steps=2, card="rtx4090"),
    "4b-80gib": replace(TASKS["real"], steps=2, card="h100"),
}
# About one token in twenty has this letter.
SHORT = "rollout.stop=[k]"
SHOWN = ("generate_seconds", "update_seconds", "sync_seconds", "step_seconds", "rollout_kl")


def measure(bench: Bench, task: Task, settings: list[str], holds: bool) -> Record:
    folder = Path(tempfile.mkdtemp(prefix=f"fits-{task.model}-", dir=bench.folder))
    run, config_file, log_file = folder / "run", folder / "flash.json", folder / "output.log"
    config, cache = bench.flash_config(task, run), bench.folder / "cache"
    config_file.write_text(json.dumps(config | {"supervisor": {"max_retries": 0}}))
    link_as_copy(config["model"], cache)
    command = [sys.executable, "-m", "benchmarks.smaller_card", *["--no-hold"] * (not holds)]
    command += [task.card, "grpo", str(config_file), SHARE, *settings]
    files, environment = (log_file, run / "metrics.jsonl"), {"FLASH_CACHE_DIR": str(cache)}
    watched = watch(
        command, environment, *files, task.steps, counts_leader=False, limit=bench.limit
    )
    result = {"card": task.card, "folder": folder.name} | summary(watched, run)
    return result | ({"error": log_tail(log_file)} if len(watched.steps) < task.steps else {})


def summary(watched: Watched, run: Path) -> Record:
    """With the fields of results/memory.json, so that later planners can be held to it too."""
    result = watched.peaks | {"first_step_seconds": watched.first_step_seconds}
    if not (run / "plan.json").exists():
        return result
    plan = json.loads((run / "plan.json").read_bytes())
    memory, host = plan["memory"], plan["host_memory"]
    events = Follower(run / "logs" / "events.jsonl").read()
    phases = [event for event in events if event["event"] == "phase"]
    full = plan["workload"]["completion_tokens"]
    return result | {
        "capacity_mib": memory["capacity_bytes"] >> 20,
        "predicted_mib": memory["peak_bytes"] >> 20,
        "predicted_host_mib": host and host["peak_bytes"] >> 20,
        "predicted_parts_mib": {name: size >> 20 for name, size in memory["parts"].items()},
        "predicted_step_seconds": (plan.get("estimate") or {}).get("step_seconds"),
        "is_full_length": {step["completion_tokens"] for step in watched.steps} == {full},
        "phase_seconds": [
            [one["message"], round(after["time"] - one["time"], 1)]
            for one, after in pairwise(phases)
        ],
        "each_step_seconds": [step["step_seconds"] for step in watched.steps],
        "model": plan["model"],
        "workload": plan["workload"],
        "settings": {name: setting["value"] for name, setting in plan["settings"].items()},
        "last_step": watched.steps[-1] if watched.steps else {},
        "warnings": [event["message"] for event in events if event["event"] == "warning"],
    }


def show(name: str, result: Record) -> None:
    step = result.get("last_step", {})
    figures = {key: value for key, value in result.items() if isinstance(value, int | float)}
    figures |= {key: step[key] for key in SHOWN if step.get(key) is not None}
    print(f"{name}:", *(f"{key}={value:.5g}" for key, value in figures.items()), flush=True)
    if "error" in result:
        print(f"{name} did not finish:", result.get("predicted_parts_mib", ""), flush=True)
        print(result["error"], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Bench.add_arguments(parser)
    parser.add_argument("settings", nargs="*", help="key=value, for every row")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--steps", type=int, help="in place of each row's own")
    parser.add_argument("--no-hold", action="store_true", help="leave the rest of the card free")
    parser.add_argument("--at-once", type=int, default=1, help="rows that share the card")
    parser.add_argument("--short", action="store_true", help="end each completion early")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/fits.json")
    options, gpu = parser.parse_intermixed_args(), this_machine().gpu
    if options.at_once > 1 and not options.no_hold:
        parser.error("Rows can share the card only with --no-hold.")
    if gpu is None:
        parser.error("This needs an NVIDIA GPU.")
    bench, settings = Bench.of(options), options.settings + [SHORT] * options.short
    bench.folder.mkdir(parents=True, exist_ok=True)
    bench.write_models(ROWS[row] for row in options.rows)
    marks = [*["short"] * options.short, *["not held"] * options.no_hold, *options.settings]
    results = json.loads(options.results.read_bytes()) if options.results.exists() else {}
    with ThreadPoolExecutor(options.at_once) as pool:
        names = {}
        for row in options.rows:
            task = replace(ROWS[row], steps=options.steps or ROWS[row].steps)
            done = pool.submit(measure, bench, task, settings, not options.no_hold)
            names[done] = ", ".join([row, *marks])
        for done in as_completed(names):
            results[names[done]] = {"gpu": gpu.name, "at_once": options.at_once} | done.result()
            show(names[done], done.result())
            options.results.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any("error" in done.result() for done in names))


if __name__ == "__main__":
    main()

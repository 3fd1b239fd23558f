"""Times GRPO in Flash, TRL and tuned verl, and the floor, one after another on this machine.

python -m benchmarks.compare train.jsonl --trl-python /path/to/trl-venv/bin/python
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from benchmarks.watch import watch
from benchmarks.workloads import LEARNING, ROOT, TASKS, Bench, Task
from flash.hardware.machine import this_machine
from flash.hardware.packages import installed_versions
from flash.runs.jsonl import Record

MODULES = {"trl": "trl_grpo", "floor": "floor", "verl": "tuned_verl"}
SIDES = ["flash", *MODULES]
LAUNCHED_TWICE = ("flash", "trl")
PHASES = ("generate_seconds", "update_seconds", "sync_seconds")
AGREEMENT = ("rollout_kl", "rollout_prob_error")
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
VERL_NAMES = {"step": "step", "generate": "gen", "update": "update_actor", "sync": "update_weights"}


def launch(
    bench: Bench, python: list[str], side: str, task: Task, caches: Path, on_gpu: bool = True
) -> Record:
    folder = Path(tempfile.mkdtemp(prefix=f"{side}-{task.model}-", dir=bench.folder))
    task_file, steps_file = bench.write_task(task, folder), folder / "steps.jsonl"
    if side == "flash":
        command = [*python, "-m", "flash", "train", "grpo", str(folder / "flash.json")]
        steps_file = folder / "run" / "metrics.jsonl"
    else:
        command = [*python, "-m", f"benchmarks.{MODULES[side]}", str(task_file)]
    environment = {name: str(caches / name) for name in (*CACHES, "FLASH_CACHE_DIR")}
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    watched = watch(command, environment, folder / "output.log", steps_file, task.steps)
    if len(watched.steps) < task.steps:
        raise ChildProcessError(f"{side} did not finish. See {folder / 'output.log'}.")
    return vars(watched) | {"steps": [common_form(side, task, line) for line in watched.steps]}


def common_form(side: str, task: Task, line: Record) -> Record:
    if side == "verl":
        data = line["data"]
        tokens = round(data["response_length/mean"] * task.prompts * task.group_size)
        times = {f"{ours}_seconds": data[f"timing_s/{its}"] for ours, its in VERL_NAMES.items()}
        return times | {"tokens": tokens}
    if side == "flash":
        return line | {"update_seconds": line["update_seconds"] - line.get("sync_seconds", 0)}
    return line


def measure(bench: Bench, python: list[str], side: str, task: Task) -> Record:
    """The first launch has empty kernel caches. With real weights, it goes on to learn."""
    result = {}
    with tempfile.TemporaryDirectory(dir=bench.folder) as caches:
        if side in LAUNCHED_TWICE:
            first = LEARNING if task.model == LEARNING.model else replace(task, steps=1)
            cold = launch(bench, python, side, first, Path(caches))
            result["cold_first_step_seconds"] = cold["first_step_seconds"]
            if first == LEARNING:
                result["rewards"] = [step["reward"] for step in cold["steps"]]
            if first == LEARNING and side == "flash":
                result |= {key: fmean(step[key] for step in cold["steps"]) for key in AGREEMENT}
        timed = launch(bench, python, side, task, Path(caches))
    name = "second_first_step_seconds" if side in LAUNCHED_TWICE else "cold_first_step_seconds"
    steps = timed["steps"][1:]
    return result | {
        name: timed["first_step_seconds"],
        **{key: median(step.get(key, 0) for step in steps) for key in ("step_seconds", *PHASES)},
        "tokens_a_second": median(step["tokens"] / step["step_seconds"] for step in steps),
        "peak_mib": timed["peak_mib"],
        "each_step_seconds": [step["step_seconds"] for step in timed["steps"]],
    }


def read_libraries(pythons: dict[str, list[str]]) -> None:
    """So that no side's clock includes the disk's first read of a library that all use."""
    modules = {"flash": "flash.engines.vllm.in_process", "trl": "benchmarks.trl_grpo"}
    readers = [
        subprocess.Popen([*python, "-c", f"import {modules[side]}"], cwd=ROOT)
        for side, python in pythons.items()
        if side in modules
    ]
    if any(reader.wait() for reader in readers):
        raise SystemExit("An environment lacks a library. See docs/performance.md.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Bench.add_arguments(parser)
    parser.add_argument("--trl-python", default="", help="the Python that has trl[vllm] and peft")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/speed.json")
    parser.add_argument("--add", action="store_true", help="keep this machine's earlier results")
    options = parser.parse_args()
    if "trl" in options.sides and not options.trl_python:
        parser.error("TRL needs an environment of its own. Name its Python with --trl-python.")
    bench, machine = Bench.of(options), this_machine()
    if machine.gpu is None:
        parser.error("This needs an NVIDIA GPU.")
    bench.folder.mkdir(parents=True, exist_ok=True)
    pythons = {
        side: shlex.split(options.trl_python) if side == "trl" else [sys.executable]
        for side in options.sides
    }
    results = {"gpu": machine.gpu.name, "cpus": machine.cpus, "versions": installed_versions()}
    if options.add:
        results = json.loads(options.results.read_bytes())
    else:
        read_libraries(pythons)
    failures = []
    for name in options.tasks:
        for side, python in pythons.items():
            try:
                result = measure(bench, python, side, TASKS[name])
            except ChildProcessError as failure:
                failures.append(f"{name}: {failure}")
                continue
            results.setdefault(name, {})[side] = result
            shown = {k: round(v, 4) for k, v in result.items() if not isinstance(v, list)}
            print(name, side, json.dumps(shown), flush=True)
            options.results.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()

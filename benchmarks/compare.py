"""Times Flash, TRL, Unsloth, tuned verl and the floor, one after another on this machine.

    python -m benchmarks.compare train.jsonl --trl-python /path/to/trl-venv/bin/python
    python -m benchmarks.compare train.jsonl [key=value ...] --tasks 1.7b --no-cold \\
        --sides flash flash-unmerged unsloth --unsloth-python /path/to/unsloth-venv/bin/python

workloads.py defines the tasks, and each side's module its settings. A side is left out of a task
that it cannot do. `key=value` goes to Flash alone, and into the name of its result.

Step times are medians of a side's own clock, after the task's warm-up. `seconds_a_sample` is a mean
by this process's clock instead, so it also holds where steps overlap or differ in size. In SFT the
sides pack differently, so compare `tokens_a_second`, which counts trained tokens.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchmarks.watch import Watched, log_tail, watch
from benchmarks.workloads import LEARNING, ROOT, TASKS, Bench, Task, as_loaded_by, link_as_copy
from flash.hardware.machine import this_machine
from flash.hardware.packages import installed_versions
from flash.runs.jsonl import Record

MODULES = {
    "grpo": {"trl": "trl_grpo", "unsloth": "with_unsloth", "floor": "floor", "verl": "tuned_verl"},
    "sft": {"trl": "peer_sft", "unsloth": "with_unsloth"},
}
# Flash's GRPO, with these changes to the task.
VARIANTS = {
    "flash-unmerged": {"settings": ("engine.merge_adapter=false",)},
    # It is stopped early, since a run's last steps have nothing further to generate.
    "flash-run-ahead": {"settings": ("rollout.run_ahead=2", "train.steps=400"), "steps": 20},
    "flash-64-prompts": {"prompts": 64, "steps": 5, "warm_up": 2},
}
SIDES = ["flash", *VARIANTS, *MODULES["grpo"]]
OWN_ENVIRONMENT = {"trl": "trl[vllm] and peft", "unsloth": "unsloth and vllm"}
LAUNCHED_TWICE = ("flash", "trl")
PHASES = ("generate_seconds", "update_seconds", "sync_seconds")
AGREEMENT = ("rollout_kl", "rollout_prob_error")
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
VERL_NAMES = {"step": "step", "generate": "gen", "update": "update_actor", "sync": "update_weights"}


def launch(
    bench: Bench, python: list[str], side: str, task: Task, caches: Path | None, on_gpu: bool = True
) -> Watched:
    """Without `caches`, the kernel caches are the machine's own."""
    folder = Path(tempfile.mkdtemp(prefix=f"{side}-{task.model}-", dir=bench.folder))
    task_file, steps_file = bench.write_task(task, folder, side), folder / "steps.jsonl"
    cache = caches or bench.folder / "cache"
    environment = {name: str(caches / name) for name in CACHES if caches}
    environment |= {"FLASH_CACHE_DIR": str(cache), "UNSLOTH_COMPILE_LOCATION": f"{cache}/unsloth"}
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    if side == "flash":
        link_as_copy(bench.model(task.model, task.quantization), cache)
        program = ["benchmarks.smaller_card", task.card] if task.card else ["flash", "train"]
        command = [*python, "-m", *program, task.algorithm, str(folder / "flash.json")]
        command, steps_file = [*command, *task.settings], folder / "run" / "metrics.jsonl"
    else:
        holder = [sys.executable, "-m", "benchmarks.hold", task.card] if task.card else []
        module = f"benchmarks.{MODULES[task.algorithm][side]}"
        command = [*holder, *python, "-m", module, str(task_file)]
    log = folder / "output.log"
    watched = watch(command, environment, log, steps_file, task.steps, not task.card, bench.limit)
    if len(watched.steps) < task.steps:
        raise ChildProcessError(f"{side} did not finish. The end of {log}:\n{log_tail(log)}")
    return replace(watched, steps=[common_form(side, task, line) for line in watched.steps])


def common_form(side: str, task: Task, line: Record) -> Record:
    if side == "verl":
        data = line["data"]
        tokens = round(data["response_length/mean"] * task.prompts * task.group_size)
        times = {f"{ours}_seconds": data[f"timing_s/{its}"] for ours, its in VERL_NAMES.items()}
        return times | {"tokens": tokens}
    if side == "flash" and "update_seconds" in line:
        return line | {"update_seconds": line["update_seconds"] - line.get("sync_seconds", 0)}
    return line


def measure(
    bench: Bench, python: list[str], side: str, task: Task, only_cold: bool = False
) -> Record:
    """The first launch has empty kernel caches. Before a second, the small model learns in it."""
    result, twice = {}, side in LAUNCHED_TWICE and not only_cold
    with tempfile.TemporaryDirectory(dir=bench.folder) as caches:
        if twice:
            first = LEARNING if task == TASKS["small"] else replace(task, steps=1)
            cold = launch(bench, python, side, first, Path(caches))
            result["cold_first_step_seconds"] = cold.first_step_seconds
            if first == LEARNING:
                result["rewards"] = [step["reward"] for step in cold.steps]
            if first == LEARNING and side == "flash":
                result |= {key: fmean(step[key] for step in cold.steps) for key in AGREEMENT}
        timed = launch(bench, python, side, task, Path(caches))
    name = "second_first_step_seconds" if twice else "cold_first_step_seconds"
    return result | {name: timed.first_step_seconds} | figures(timed, task)


def measure_warm(bench: Bench, python: list[str], side: str, task: Task) -> Record:
    """The kernel caches may be warm, so the first step's time says little."""
    timed = launch(bench, python, side, task, None)
    return {"first_step_seconds": timed.first_step_seconds} | figures(timed, task)


def figures(timed: Watched, task: Task) -> Record:
    steps, seconds = (
        timed.steps[task.warm_up :],
        timed.seen_at[-1] - timed.seen_at[task.warm_up - 1],
    )
    result = {
        **{key: median(step.get(key, 0) for step in steps) for key in ("step_seconds", *PHASES)},
        "tokens_a_second": median(step["tokens"] / step["step_seconds"] for step in steps),
        "tokens_a_step": fmean(step["tokens"] for step in steps),
        **timed.peaks,
        "each_step_seconds": [step["step_seconds"] for step in timed.steps],
    }
    if task.algorithm == "grpo":
        samples = sum(step.get("completions", task.prompts * task.group_size) for step in steps)
        result["seconds_a_sample"] = seconds / samples
    if known := [step["rollout_kl"] for step in steps if step.get("rollout_kl") is not None]:
        result["timed_rollout_kl"] = fmean(known)
    return result


def runs(options: argparse.Namespace) -> Iterator[tuple[str, str, str, Task]]:
    """The task's name, the result's name, the trainer, and what it is to do."""
    for name, label in product(options.tasks, options.sides):
        side, task = "flash" if label in VARIANTS else label, TASKS[name]
        if side not in task.sides or (label in VARIANTS and task.algorithm != "grpo"):
            continue
        task = replace(task, **VARIANTS.get(label, {}))
        if options.steps:
            task = replace(task, steps=options.steps, warm_up=min(task.warm_up, options.steps - 1))
        if side == "flash":
            task = replace(task, settings=(*task.settings, *options.settings))
            label = " ".join([label, *options.settings])
        elif options.rows_a_pass:
            task = replace(task, rows_a_pass={side: options.rows_a_pass})
        yield name, label, side, task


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


def read_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Bench.add_arguments(parser)
    parser.add_argument("settings", nargs="*", help="key=value, for Flash")
    for side, needs in OWN_ENVIRONMENT.items():
        parser.add_argument(f"--{side}-python", default="", help=f"the Python that has {needs}")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["small", "real"])
    usual = ["flash", "trl", "floor", "verl"]
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=usual)
    launches = parser.add_mutually_exclusive_group()
    launches.add_argument("--only-cold", action="store_true", help="launch once, with empty caches")
    launches.add_argument("--no-cold", action="store_true", help="launch once, and keep the caches")
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--rows-a-pass", type=int, help="the other trainers' micro-batch")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/speed.json")
    parser.add_argument("--add", action="store_true", help="keep this machine's earlier results")
    options = parser.parse_intermixed_args(arguments)
    for side in OWN_ENVIRONMENT.keys() & options.sides:
        if not getattr(options, f"{side}_python"):
            parser.error(f"{side} needs an environment of its own. Name it with --{side}-python.")
    if options.steps is not None and options.steps < 2:
        parser.error("The first step is never timed, so --steps must be 2 or more.")
    return options


def main() -> None:
    options, machine = read_options(), this_machine()
    if machine.gpu is None:
        sys.exit("This needs an NVIDIA GPU.")
    bench, wanted = Bench.of(options), list(runs(options))
    bench.folder.mkdir(parents=True, exist_ok=True)
    bench.write_models(as_loaded_by(side, task) for _, _, side, task in wanted)
    pythons = {
        side: shlex.split(getattr(options, f"{side}_python", "")) or [sys.executable]
        for _, _, side, _ in wanted
    }
    results = {"gpu": machine.gpu.name, "cpus": machine.cpus, "versions": installed_versions()}
    if options.add and options.results.exists():
        results = json.loads(options.results.read_bytes())
    elif not options.no_cold:
        read_libraries(pythons)
    failures = []
    for name, label, side, task in wanted:
        try:
            if options.no_cold:
                result = measure_warm(bench, pythons[side], side, task)
            else:
                result = measure(bench, pythons[side], side, task, options.only_cold)
        except ChildProcessError as failure:
            print(f"{name}: {failure}", flush=True)
            failures.append(f"{label} did not finish {name}.")
            continue
        results.setdefault(name, {})[label] = result
        shown = {k: round(v, 4) for k, v in result.items() if not isinstance(v, list)}
        print(name, label, json.dumps(shown), flush=True)
        options.results.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()

"""Trains the `tools` template with slow tools, in step with training and running ahead.

flash init --template tools shop && cd shop && flash train sft sft.yaml && cd ..
python -m benchmarks.run_ahead shop
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.workloads import ROOT
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record

STEPS = 20


def measure(project: Path, run_ahead: int, settings: list[str]) -> Record:
    run = RunDirectory(project / "runs" / f"ahead-{run_ahead}")
    environment = f"environment={ROOT / 'benchmarks' / 'slow_shop.py'}:SlowShop"
    # Evaluations on the way would give a run ahead's episodes time that no step is charged for.
    own = [f"train.steps={STEPS}", "train.eval_every=0", f"rollout.run_ahead={run_ahead}"]
    command = [sys.executable, "-m", "flash", "train", "grpo", project / "flash.yaml"]
    arguments = [environment, f"output={run.path}", *own, *settings]
    subprocess.run([*command, *arguments], cwd=ROOT, check=True, stdout=sys.stderr)
    lines = run.metrics()
    steps = [line for line in lines if "loss" in line]
    seconds = sum(step["step_seconds"] for step in steps)
    return {
        "run_ahead": run_ahead,
        "samples_a_second": sum(step["completions"] for step in steps) / seconds,
        "staleness": fmean(step.get("staleness", 0) for step in steps),
        "held_out_rewards": [line["eval_reward"] for line in lines if "eval_reward" in line],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("project", type=Path)
    parser.add_argument("settings", nargs="*", help="key=value, for every run")
    parser.add_argument("--run-ahead", type=int, nargs="+", default=[0, 3])
    options = parser.parse_args()
    for run_ahead in options.run_ahead:
        print(json.dumps(measure(options.project.absolute(), run_ahead, options.settings)))


if __name__ == "__main__":
    main()

"""What today's planner estimates for a step of each measured run.

python -m benchmarks.timings
"""

import json

from benchmarks.cards import shape_of
from benchmarks.predictions import MEASURED, measured_runs, problem_of
from benchmarks.workloads import MAX_PROMPT_TOKENS, TASKS
from flash.config.schema import EngineConfig
from flash.hardware.facts import Machine
from flash.hardware.gpus import find_gpu
from flash.plan.facts import Workload
from flash.plan.settings import Plan, Setting
from flash.plan.timing import step_seconds
from flash.plan.verl import plan_verl
from flash.runs.jsonl import Record

MEAN_PROMPT_TOKENS = 90
TIMED = {"speed.json": ("real", "moe"), "speed-hybrid.json": ("hybrid", "4b-as-hybrid")}


def estimated_seconds(run: Record) -> float:
    problem, layout = problem_of(run)
    settings = {name: Setting(value, "") for name, value in run["settings"].items()}
    plan = Plan("verl", problem.gpu, 1, settings, problem.estimate(layout))
    return step_seconds(problem.model, problem.load, plan)


def measured_seconds() -> dict[str, float]:
    """Each run's last step. One of `small`'s is too short to trust, so it has its median."""
    seconds = {name: run["last_step"]["step_seconds"] for name, run in measured_runs().items()}
    return seconds | {"small": _median_step("speed.json", "small")}


def planned_seconds(name: str) -> float:
    """For a GRPO task of benchmarks.compare, under the plan that it gets today on an H100."""
    task = TASKS[name]
    shape, adapter = shape_of(task.model, task.quantization)
    sizes = task.prompts, task.group_size, MAX_PROMPT_TOKENS, task.completion_tokens
    load = Workload(*sizes, 16, adapter, mean_prompt_tokens=MEAN_PROMPT_TOKENS)
    plan = plan_verl(shape, load, Machine(find_gpu("h100")), EngineConfig())
    return step_seconds(shape, load, plan)


def timed_seconds() -> dict[str, float]:
    """The tasks that were timed with today's default settings."""
    return {task: _median_step(file, task) for file, tasks in TIMED.items() for task in tasks}


def _median_step(file: str, task: str) -> float:
    return json.loads(MEASURED.with_name(file).read_bytes())[task]["flash"]["step_seconds"]


if __name__ == "__main__":
    runs = measured_runs()
    rows = [(name, estimated_seconds(runs[name]), s) for name, s in measured_seconds().items()]
    rows += [(f"{name}, timed", planned_seconds(name), s) for name, s in timed_seconds().items()]
    for name, estimate, measured in rows:
        print(f"| `{name}` | {estimate:.2f} | {measured:.2f} | {estimate / measured - 1:+.0%} |")

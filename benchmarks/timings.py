"""What today's planner estimates for a step of each measured run.

python -m benchmarks.timings
"""

import json

from benchmarks.predictions import MEASURED, measured_runs, problem_of
from flash.plan.settings import Plan, Setting
from flash.plan.timing import step_seconds
from flash.runs.jsonl import Record


def estimated_seconds(run: Record) -> float:
    problem, layout = problem_of(run)
    settings = {name: Setting(value, "") for name, value in run["settings"].items()}
    plan = Plan("verl", problem.gpu, 1, settings, problem.estimate(layout))
    return step_seconds(problem.model, problem.load, plan)


def measured_seconds() -> dict[str, float]:
    """Each run's last step, or its median where it was timed beside other trainers."""
    medians = json.loads(MEASURED.with_name("speed.json").read_bytes())
    return {
        name: (medians[name]["flash"] if name in medians else run["last_step"])["step_seconds"]
        for name, run in measured_runs().items()
    }


if __name__ == "__main__":
    for name, measured in measured_seconds().items():
        estimate = estimated_seconds(measured_runs()[name])
        print(f"| `{name}` | {estimate:.2f} | {measured:.2f} | {estimate / measured - 1:+.0%} |")

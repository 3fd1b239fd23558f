"""Where the GPU's time goes in one of Flash's steps, and how long it waits for the CPU.

    python -m benchmarks.kernel_times train.jsonl [key=value ...] [--task 1.7b]

The backend runs in this process, and torch's profiler records the task's last full step. Recording
slows each launch, so the steps before it give the true time. Early passes count under `generate`.
"""

import argparse
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any, NamedTuple

from benchmarks.workloads import TASKS, Bench
from flash.config.load import load_config
from flash.launch.planning import make_job, plan_run
from flash.runs.events import Events
from flash.runs.job import Job
from flash.runs.jsonl import Record
from flash.supervision.commands import launch_for

KINDS = {
    "attention": "flash|attn|atten",
    "matrix products": "gemm|gemv|nvjet|cutlass|multiply|marlin|machete|splitk|moe",
    "copies": "memcpy|memset",
    "other": "",
}
LISTED, NAME_LENGTH = 14, 90


class Kernel(NamedTuple):
    start: float
    seconds: float
    name: str


def summary(kernels: Iterable[Kernel]) -> Record:
    """Time in which two kernels run counts for the one that began first."""
    by_kind: dict[str, float] = dict.fromkeys(KINDS, 0.0)
    by_name: dict[str, float] = Counter()
    until = float("-inf")
    for start, seconds, name in sorted(kernels):
        by_name[name] += max(0.0, start + seconds - max(start, until))
        until = max(until, start + seconds)
    for name, seconds in by_name.items():
        by_kind[next(k for k, words in KINDS.items() if re.search(words, name, re.I))] += seconds
    longest = sorted(by_name.items(), key=lambda pair: -pair[1])[:LISTED]
    listed = [[round(seconds, 4), name[:NAME_LENGTH]] for name, seconds in longest]
    return {"busy_seconds": sum(by_name.values()), **by_kind, "longest": listed}


def recorded(work: Callable[[], Any]) -> tuple[Any, Record]:
    import torch
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        started, result = time.perf_counter(), work()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    # The profiler's own list takes minutes to build for a step's half a million kernels.
    kernels = (
        Kernel(event.start_ns() / 1e9, event.duration_ns() / 1e9, event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA
    )
    return result, {"seconds": seconds, **summary(kernels)}


def last_full_step(job: Job) -> int:
    """The steps after it only finish what was begun ahead of them."""
    return job.steps - job.config.rollout.run_ahead


def profile_last_step(job: Job) -> Record:
    from flash.backends.colocated import ColocatedBackend
    from flash.backends.verl.child.__main__ import work
    from flash.rollouts.feed import RolloutFeed
    from flash.trainer.learner import Learner

    phases: Record = {}

    def record(phase: str, owner: type, name: str) -> None:
        @wraps(method := getattr(owner, name))
        def call(*given: Any, **named: Any) -> Any:
            if len(job.run.metrics("train")) + 1 != last_full_step(job):
                return method(*given, **named)
            result, phases[phase] = recorded(lambda: method(*given, **named))
            return result

        setattr(owner, name, call)

    record("generate", RolloutFeed, "for_step")
    record("update", Learner, "update")
    record("sync", ColocatedBackend, "_sync")
    work(job, Events(job.run.events_file))
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    Bench.add_arguments(parser)
    parser.add_argument("settings", nargs="*", help="key=value")
    parser.add_argument(
        "--task", choices=[n for n, t in TASKS.items() if not t.card], default="1.7b"
    )
    options = parser.parse_intermixed_args()
    bench, task = Bench.of(options), TASKS[options.task]
    bench.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(mkdtemp(prefix=f"kernels-{task.model}-", dir=bench.folder))
    (folder / "flash.json").write_text(json.dumps(bench.flash_config(task, folder / "run")))
    loaded = load_config(task.algorithm, folder / "flash.json", options.settings)
    job = make_job(plan_run(loaded, folder, will_train=True), folder)
    if job.plan.backend != "verl" or job.plan.gpus != 1:
        parser.error("This needs one NVIDIA GPU.")
    if last_full_step(job) < 2:
        parser.error(f"This needs train.steps={job.config.rollout.run_ahead + 2} or more.")
    job.run.log_file.parent.mkdir(parents=True)
    os.environ.update(launch_for(job).environment)
    phases = profile_last_step(job)
    before = job.run.metrics("train")[: last_full_step(job) - 1]
    steps = before[task.warm_up :] or before[-1:]
    names = [name for name in steps[-1] if name.endswith("_seconds")]
    times = {name: median(step.get(name, 0) for step in steps) for name in names}
    print(json.dumps(times | phases, indent=1))


if __name__ == "__main__":
    main()

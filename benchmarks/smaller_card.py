"""Trains with the plan for a smaller card, while this process holds the rest of the real one.

python -m benchmarks.smaller_card rtx4090 grpo CONFIG [key=value ...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from flash.backends.verl.mirrors import ROLLOUT
from flash.config.load import load_config
from flash.launch.inputs import scratch_folder
from flash.launch.local import execute
from flash.launch.planning import make_job, plan_run


def hold_all_but(size: int) -> tuple[torch.Tensor, float]:
    """Returns what it holds, and the share of the card that is left."""
    free, total = torch.cuda.mem_get_info()
    held = torch.empty(free - size, dtype=torch.uint8, device="cuda")
    print(f"{torch.cuda.mem_get_info()[0] >> 20:,} MiB are left free.", flush=True)
    return held, size / total


def main(card: str, algorithm: str, config: str, *settings: str) -> None:
    loaded = load_config(algorithm, Path(config), [*settings, f"worker.gpu={card}"])
    with scratch_folder() as scratch:
        planned = plan_run(loaded, scratch, will_train=False)
        job = make_job(planned, scratch)
        _held, share = hold_all_but(job.plan.memory.capacity)
        # vLLM takes this as a share of the real card.
        engine = f"{ROLLOUT}.gpu_memory_utilization={job.plan['gpu_memory_utilization'] * share:f}"
        execute(replace(job, overrides=[*job.overrides, engine]), planned, print)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How many prompts go to vLLM at once."""

from collections.abc import Iterator

from flash.engines.interface import Sampling
from flash.runs.job import Job


def waves(
    job: Job, prompts: list[list[int]], sampling: Sampling
) -> Iterator[tuple[list[list[int]], Sampling]]:
    """An evaluation goes in waves: each prompt admitted mid-way costs a pass with no graph."""
    rollout = job.config.rollout
    size = max(rollout.prompts_per_step * rollout.group_size, job.plan["max_num_seqs"])
    for start in range(0, len(prompts), size):
        yield prompts[start : start + size], sampling.reseeded("wave", start)

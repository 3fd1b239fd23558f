"""How many prompts go to vLLM at once."""

from flash.training.job import Job


def waves(job: Job, prompts: list[list[int]]) -> list[list[list[int]]]:
    """An evaluation goes in waves: each prompt admitted mid-way costs a pass with no graph."""
    rollout = job.config.rollout
    size = max(rollout.prompts_per_step * rollout.group_size, job.plan["max_num_seqs"])
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]

"""verl's config, as the child uses it."""

import os

from omegaconf import DictConfig

from flash.backends.verl.compose import compose
from flash.runs.job import Job


def load_config(job: Job) -> DictConfig:
    config = compose(job.algorithm, job.overrides)
    model = config.model if job.algorithm == "sft" else config.actor_rollout_ref.model
    # verl resolves its config more than once, and the second time takes a literal ${ for a
    # reference. Such a path reaches it through a link.
    for key in ("path", "lora_adapter_path"):
        if "${" in (model[key] or ""):
            link = job.scratch / f"{key}-{os.getpid()}"
            link.symlink_to(model[key])
            model[key] = str(link)
    return config

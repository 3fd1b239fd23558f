"""verl's config, as the child uses it."""

import os

from omegaconf import DictConfig

from flash.backends.verl.compose import compose
from flash.runs.job import Job


def load_config(job: Job) -> DictConfig:
    config = compose(job.algorithm, job.overrides)
    model = config.get("actor_rollout_ref", config).model
    # verl resolves its config more than once, and the second time takes a literal ${ for a
    # reference. Such a path reaches it through a link.
    if "${" in model.path:
        link = job.scratch / f"model-{os.getpid()}"
        link.symlink_to(model.path)
        model.path = str(link)
    return config

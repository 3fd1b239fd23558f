"""Checks across keys: combinations that cannot work, and keys that would do nothing."""

from flash.config.origins import Origins
from flash.config.schema import RunConfig


def check_combinations(config: RunConfig, origins: Origins) -> None:
    rollout, worker = config.rollout, config.worker
    refusals = (
        (
            config.environment is None,
            "environment",
            "GRPO needs a reward. Set 'environment' to a Python file that defines "
            "reward(completion, ...), or to the built-in gsm8k.",
        ),
        (
            rollout.group_size < 2,
            "rollout.group_size",
            "GRPO compares the completions of a prompt, so it needs at least 2. "
            "Raise rollout.group_size; 8 is usual.",
        ),
        (
            rollout.top_k == 1,
            "rollout.top_k",
            "with rollout.top_k=1 a group's completions are all the same, so nothing is learnt. "
            "Raise it, or remove it.",
        ),
        (
            config.grpo.updates_per_step > rollout.prompts_per_step,
            "grpo.updates_per_step",
            f"{rollout.prompts_per_step} prompts cannot fill {config.grpo.updates_per_step} "
            "updates. Lower grpo.updates_per_step, or raise rollout.prompts_per_step.",
        ),
        (
            worker.backend == "embedded" and worker.gpus > 1,
            "worker.gpus",
            "the embedded backend uses one device. Set worker.gpus=1, or worker.backend=verl.",
        ),
        (
            worker.backend == "embedded" and worker.gpu is not None,
            "worker.gpu",
            "worker.gpu plans for verl, but worker.backend is embedded. Remove one of them.",
        ),
        (
            0 < config.eval.temperature < 0.01,
            "eval.temperature",
            "eval.temperature should be 0, for the likeliest token, or at least 0.01.",
        ),
    )
    for applies, key, message in refusals:
        if applies:
            raise origins.refuse(key, message)


def idle_keys(config: RunConfig) -> list[str]:
    """A warning for each key that was set and will have no effect."""
    given = config.train.model_dump(exclude_defaults=True)
    warnings = (
        ("batch_size" in given, "GRPO ignores train.batch_size; see rollout.prompts_per_step."),
        ("max_tokens" in given, "GRPO ignores train.max_tokens; see rollout.max_prompt_tokens."),
        (config.teacher.model is not None, "GRPO ignores 'teacher'."),
        (
            config.train.steps is not None and config.train.epochs > 1,
            "train.steps is set, so train.epochs is ignored.",
        ),
    )
    return [message for applies, message in warnings if applies]

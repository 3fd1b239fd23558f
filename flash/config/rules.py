"""Checks across keys: combinations that cannot work, and keys that would do nothing."""

import re
from operator import attrgetter

from flash.config.origins import Origins
from flash.config.reward import RewardSpec, parts_of
from flash.config.reward_parts import TASK_PREFIX, JsonSchemaPart, JudgePart, TaskPart
from flash.config.schema import Algorithm, RunConfig
from flash.config.worker import worker_rules
from flash.redact import keep_secret, redact

_Rule = tuple[bool, str, str]
"""Whether it is broken, the key to point at, and what to say."""

_SFT_ONLY = ("train.batch_size", "train.max_tokens")
_IGNORED = {
    "sft": (
        "environment",
        "rollout",
        "grpo",
        "opd",
        "teacher",
        "reward",
        "tools",
        "eval.temperature",
    ),
    "grpo": (*_SFT_ONLY, "opd", "teacher"),
    "opd": (*_SFT_ONLY, "grpo"),
}


def check_combinations(algorithm: Algorithm, config: RunConfig, origins: Origins) -> None:
    own = {"sft": [], "grpo": _grpo_rules(config), "opd": _opd_rules(config)}[algorithm]
    shared = _reward_rules(config) + _common_rules(config) + worker_rules(config.worker)
    for is_broken, key, message in own + shared:
        if is_broken:
            raise origins.refuse(key, message)


def token_limit(algorithm: Algorithm, config: RunConfig) -> int:
    """The longest sequence that the config allows."""
    if algorithm == "sft":
        return config.train.max_tokens
    return config.rollout.max_prompt_tokens + config.rollout.max_completion_tokens


def needs_distributions(algorithm: Algorithm, config: RunConfig) -> bool:
    by_algorithm = {"grpo": config.grpo.entropy_coef > 0, "opd": config.opd.loss == "forward_kl"}
    return by_algorithm.get(algorithm, False)


def reward_of(algorithm: Algorithm, config: RunConfig) -> str | RewardSpec | None:
    """The environment, if this algorithm scores with one."""
    environment, conversational = config.environment, config.reward.conversational
    if algorithm == "sft" or environment is None:
        return None
    is_plain = isinstance(environment, str) and conversational is None
    return str(environment) if is_plain else RewardSpec(environment, conversational)


def secret_variables(config: RunConfig) -> list[str]:
    """The environment variables that the config names as holding keys."""
    judges = (part for part in parts_of(config.environment).values() if isinstance(part, JudgePart))
    keys = [config.teacher.api_key_env, *(each.api_key_env for each in judges)]
    return [*filter(None, keys), *config.worker.secrets]


def keep_secrets(config: RunConfig) -> None:
    for variable in secret_variables(config):
        keep_secret(variable)


def idle_keys(algorithm: Algorithm, config: RunConfig) -> list[str]:
    """Warnings for keys that were set and will have no effect."""
    ignored = _changed(config, _IGNORED[algorithm])
    if "environment" in ignored and config.data.train.startswith(TASK_PREFIX):
        ignored.remove("environment")
    warnings = [f"{algorithm.upper()} ignores {', '.join(ignored)}."] if ignored else []
    if config.train.steps is not None and config.train.epochs > 1:
        warnings.append("train.steps is set, so train.epochs is ignored.")
    if any("\\n" in string for string in config.rollout.stop):
        warnings.append(r"""rollout.stop has a backslash and an n. A line break is ["\n"].""")
    return warnings


def episode_keys(config: RunConfig) -> str:
    """The keys that were set, of those that only episodes use."""
    return ", ".join(_changed(config, ("rollout.max_turns", "rollout.max_turn_tokens", "tools")))


def _changed(config: RunConfig, keys: tuple[str, ...]) -> list[str]:
    defaults = RunConfig(model=config.model, data=config.data)
    return [key for key in keys if attrgetter(key)(config) != attrgetter(key)(defaults)]


def _grpo_rules(config: RunConfig) -> list[_Rule]:
    rollout = config.rollout
    return [
        (
            config.environment is None,
            "environment",
            "GRPO needs a reward. Set 'environment' to a Python file that defines "
            "reward(completion, ...), or to a built-in such as gsm8k or math.",
        ),
        (
            not any(part.weight for part in parts_of(config.environment).values()),
            "environment",
            "every part of the reward has weight 0, so nothing is learnt. Give one a weight.",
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
    ]


def _opd_rules(config: RunConfig) -> list[_Rule]:
    teacher = config.teacher
    mixes_reward = config.environment is not None and config.opd.reward_weight > 0
    return [
        (
            teacher.model is None,
            "teacher.model",
            "OPD needs a teacher. Set teacher.model to a Hub name or folder, or with teacher.url "
            "to the name it is served under.",
        ),
        (
            teacher.url is not None and not teacher.url.startswith(("http://", "https://")),
            "teacher.url",
            "teacher.url should start with http:// or https://.",
        ),
        (
            teacher.url is None and bool(teacher.tokenizer or teacher.api_key_env),
            "teacher.url",
            "teacher.tokenizer and teacher.api_key_env are for an endpoint. Set teacher.url, or "
            "remove them.",
        ),
        (
            mixes_reward and config.rollout.group_size < 2,
            "rollout.group_size",
            "mixing in a reward compares the completions of a prompt, so it needs at least 2. "
            "Raise rollout.group_size, or set opd.reward_weight=0.",
        ),
    ]


def _reward_rules(config: RunConfig) -> list[_Rule]:
    parts = parts_of(config.environment)
    tasks = [part.use for part in parts.values() if isinstance(part, TaskPart)]
    rules = [(len(tasks) > 1, "environment", "a run takes one reasoning-gym task. Keep one.")]
    rules += [
        (
            bool(tasks) and source.startswith(TASK_PREFIX) and source not in tasks,
            key,
            f"{key} is {source}, but the reward scores another task. Name the same in both.",
        )
        for key, source in (("data.train", config.data.train), ("data.eval", config.data.eval))
        if source
    ]
    for name, part in parts.items():
        key = f"environment.{name}"
        if isinstance(part, JudgePart):
            rules += _judge_rules(key, part)
        elif isinstance(part, JsonSchemaPart) and part.column:
            message = f"{key} has both 'schema' and 'column'. Keep one."
            rules.append((part.definition is not None, key, message))
    return rules


def _judge_rules(key: str, judge: JudgePart) -> list[_Rule]:
    """None of these repeats the value, which may be a key."""
    return [
        (
            not judge.url.startswith(("http://", "https://")),
            f"{key}.url",
            f"{key}.url should start with http:// or https://.",
        ),
        (
            redact(judge.url) != judge.url,
            f"{key}.url",
            f"{key}.url holds a secret, which a run cannot save. Export the key, and name its "
            f"variable in {key}.api_key_env.",
        ),
        (
            not re.fullmatch(r"[A-Z_][A-Z0-9_]*", judge.api_key_env or "_"),
            f"{key}.api_key_env",
            f"{key}.api_key_env should be a variable's name in capitals, such as JUDGE_KEY, and "
            "not the key itself.",
        ),
    ]


def _common_rules(config: RunConfig) -> list[_Rule]:
    worker = config.worker
    return [
        (
            config.data.eval is not None and config.data.eval_fraction is not None,
            "data.eval_fraction",
            "data.eval already names the held-out rows. Remove one of them.",
        ),
        (
            config.train.early_stop_patience is not None
            and not (config.data.eval or config.data.eval_fraction),
            "train.early_stop_patience",
            "early stopping watches held-out rows. Set data.eval or data.eval_fraction.",
        ),
        (
            config.train.early_stop_patience is not None and config.train.eval_every == 0,
            "train.early_stop_patience",
            "early stopping needs evaluations during the run. Set train.eval_every above 0.",
        ),
        (
            worker.backend == "embedded" and worker.gpus > 1,
            "worker.gpus",
            "the embedded backend uses one device. Set worker.gpus=1, or worker.backend=verl.",
        ),
        (
            worker.backend == "embedded" and worker.named_gpu is not None,
            "worker.gpu",
            "worker.gpu plans for verl, but worker.backend is embedded. Remove one of them.",
        ),
        (
            any(redact(server) != server for server in config.tools.mcp),
            "tools.mcp",
            "tools.mcp holds a secret, which a run cannot save. Export it instead: a server that "
            "Flash starts gets its environment variables.",
        ),
        (
            0 < config.eval.temperature < 0.01,
            "eval.temperature",
            "eval.temperature should be 0, for the likeliest token, or at least 0.01.",
        ),
    ]

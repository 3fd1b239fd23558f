"""Reads and measures everything a run is made from, short of the model's weights."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from flash.config.load import LoadedConfig
from flash.config.rules import idle_keys
from flash.config.schema import RunConfig
from flash.data.chat import Chat
from flash.data.prepare import PreparedData, prepare_data
from flash.environments.pool import RewardPool
from flash.models.adapter_spec import AdapterSpec
from flash.models.files import has_tokenizer, load_tokenizer, locate_model
from flash.plan.facts import ModelShape, Workload
from flash.plan.refusals import KeyRefused, check_workload

# Ray's sockets live in the scratch folder, and a socket's path holds about 100 bytes.
LONGEST_TEMP_FOLDER = 16


@dataclass(frozen=True)
class Inputs:
    model_folder: Path
    shape: ModelShape
    adapter: AdapterSpec
    workload: Workload
    steps: int
    chat: Chat | None
    data: PreparedData | None
    """Both are None only when planning for a model that came without its tokenizer."""
    warnings: list[str]


@contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="flash-", dir=parent, ignore_cleanup_errors=True) as f:
        yield Path(f)


@contextmanager
def placed_refusals(loaded: LoadedConfig) -> Iterator[None]:
    """Adds the file and line to a refusal that names a key."""
    try:
        yield
    except KeyRefused as refusal:
        raise loaded.origins.refuse(refusal.key, str(refusal)) from None


def read_inputs(loaded: LoadedConfig, scratch: Path, needs_tokenizer: bool = True) -> Inputs:
    config, rollout = loaded.config, loaded.config.rollout
    folder = locate_model(config.model)
    # These import torch, which a wrong model name need not wait for.
    from flash.models.lora import resolve_adapter
    from flash.models.shape import build_skeleton, read_shape

    skeleton = build_skeleton(folder, config.trust_remote_code)
    shape = read_shape(skeleton, Path(config.model).name)
    with placed_refusals(loaded):
        adapter = resolve_adapter(skeleton, config.lora)
    if needs_tokenizer or has_tokenizer(folder):
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        chat = Chat(tokenizer, config.data.chat_template_kwargs)
        data = prepare_data(config, chat, scratch)
        longest, warnings = max(split.measures.longest for split in data.splits), data.warnings
    else:
        chat, data, longest = None, None, rollout.max_prompt_tokens
        warnings = [f"{folder} has no tokenizer, so this assumes prompts of {longest:,} tokens."]
    workload = Workload(
        rollout.prompts_per_step,
        rollout.group_size,
        longest,
        rollout.max_completion_tokens,
        adapter.rank,
        adapter.parameters,
    )
    with placed_refusals(loaded):
        check_workload(shape, workload, config.engine)
        steps = _steps(config, data)
    return Inputs(folder, shape, adapter, workload, steps, chat, data, idle_keys(config) + warnings)


def reward_pool(config: RunConfig) -> RewardPool:
    """One worker, for trying the reward before a run."""
    assert config.environment
    return RewardPool(config.environment, 1, config.reward.timeout_seconds)


def check_reward(rewards: RewardPool, data: PreparedData) -> None:
    for split in data.splits:
        rewards.check_columns(split.measures.columns)


def _steps(config: RunConfig, data: PreparedData | None) -> int:
    train = config.train
    per_epoch = data.train.measures.rows // config.rollout.prompts_per_step if data else 1
    steps = train.steps or train.epochs * per_epoch
    if data and train.warmup_steps > steps:
        raise KeyRefused(
            "train.warmup_steps",
            f"a warm-up of {train.warmup_steps} steps outlasts the run's {steps}. Lower it.",
        )
    return steps

"""Tries a reward or an environment before a run."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from flash.config.algorithms import algorithm_spec
from flash.config.load import LoadedConfig
from flash.config.schema import EngineConfig
from flash.engines.interface import Sampling
from flash.environments.episodes.session import EpisodeError
from flash.environments.pools import Pools, start_pools
from flash.errors import InputError
from flash.hardware.machine import this_machine
from flash.hardware.requirements import gpu_findings, refuse_problems
from flash.launch.inputs import Inputs, check_reward
from flash.launch.planning import PlannedRun, make_job, plan_run
from flash.plan.embedded import plan_embedded
from flash.rollouts.collectors import open_collector
from flash.rollouts.episode import EpisodeRunner
from flash.rollouts.scored import Rollouts

GROUP_SIZE = 4


def trial_pools(loaded: LoadedConfig) -> AbstractContextManager[Pools]:
    return start_pools(loaded.algorithm, loaded.config, workers=1)


def plan_and_check(loaded: LoadedConfig, scratch: Path, will_train: bool) -> PlannedRun:
    """The user's code loads in its own processes while this one reads the model and the data."""
    with trial_pools(loaded) as pools:
        planned = plan_run(loaded, scratch, will_train)
        check_pools(pools, loaded, planned.inputs)
    return planned


def check_pools(pools: Pools, loaded: LoadedConfig, inputs: Inputs) -> None:
    """Refuses code that does not load, or that the data does not suit."""
    if inputs.data and pools.rewards:
        check_reward(pools.rewards, inputs.data)
    if not (inputs.data and inputs.chat and (pool := pools.environments)):
        return
    spec = algorithm_spec(loaded.algorithm)
    if spec.needs_reward and not pools.rewards and "score" not in pool.info.methods:
        raise InputError(f"{pool.spec}: has no score(), which {spec.title} learns from. Add one.")
    stage = EpisodeRunner(inputs.chat, inputs.end_tokens, loaded.config.rollout, pool)
    for split in inputs.data.splits:
        pool.check_columns(split.measures.columns)
        if pool.info.tools:
            longest = max(split.examples, key=lambda example: len(example.tokens))
            try:
                stage.opened(longest, longest.messages)
            except EpisodeError as error:
                raise InputError(f"{longest.place}: {error}") from None


def play_trial(
    pools: Pools, loaded: LoadedConfig, inputs: Inputs, scratch: Path, episodes: int, rounds: int
) -> Rollouts:
    """With the model as training would start from it, in this process.

    Rare successes are enough to learn from, so further rounds follow while no rewards differ.
    """
    machine, on_cpu = this_machine(), loaded.config.engine.device == "cpu"
    if machine.gpu and not on_cpu:
        refuse_problems(gpu_findings([machine.gpu], "torch"))

    from flash.backends.embedded.backend import EmbeddedBackend

    assert inputs.data and inputs.chat
    store, size = inputs.data.train.examples, min(GROUP_SIZE, episodes)
    groups = min(len(store), -(-episodes // size))
    workload = replace(inputs.workload, prompts_per_step=groups, group_size=size, teacher=None)
    pins = EngineConfig(device="cpu" if on_cpu else None)
    plan = plan_embedded(inputs.shape, workload, machine, pins)
    config = loaded.config.model_copy(update={"output": str(scratch / "trial")})
    inputs = replace(inputs, workload=workload, teacher=None)
    job = make_job(
        PlannedRun(replace(loaded, config=config), inputs, machine, plan, [], []), scratch
    )
    job.run.log_file.parent.mkdir(parents=True)
    assert inputs.chat
    sampling = Sampling.of(config.rollout, job.end_tokens).reseeded(config.train.seed)
    with open_collector(job, EmbeddedBackend(job, inputs.chat), inputs.chat, pools) as collector:
        played = collector.roll(store.take(range(groups)), size, sampling)
        for first in range(groups, min(len(store), rounds * groups), groups):
            is_measured = any(rollout.score.value is not None for rollout in played.flat)
            if not is_measured or played.flat_groups < len(played.groups):
                break
            rows = store.take(range(first, min(len(store), first + groups)))
            more = collector.roll(rows, size, sampling.reseeded(first))
            played = replace(played, groups=played.groups + more.groups)
    return played

"""Tries the data, the reward and a few episodes with the real model, and judges what it sees."""

from functools import partial
from pathlib import Path
from typing import Protocol

from flash.config.load import LoadedConfig
from flash.data.chat import Chat
from flash.data.prepare import PreparedData
from flash.environments.pools import Pools
from flash.environments.probe import Probe, probe_reward
from flash.errors import InputError, count
from flash.hardware.machine import this_machine
from flash.launch.inputs import Inputs, read_inputs, scratch_folder
from flash.launch.observer import Observer
from flash.launch.planning import machine_findings
from flash.launch.trials import check_pools, play_trial, trial_pools
from flash.rollouts.scored import Rollouts

EPISODES, ROUNDS = 16, 4
LARGEST_ON_A_CPU = 1_000_000_000
SHOWN_CHARACTERS = 48


class CheckObserver(Observer, Protocol):
    def read(self, chat: Chat, data: PreparedData, pools: Pools, probes: list[Probe]) -> None:
        """Gets all that was learnt without the model."""

    def played(self, chat: Chat, rollouts: Rollouts) -> None: ...


def run_checks(loaded: LoadedConfig, observer: CheckObserver, episodes: int | None) -> int:
    with scratch_folder() as scratch, trial_pools(loaded) as pools:
        inputs = read_inputs(loaded, scratch)
        check_pools(pools, loaded, inputs)
        _check_without_model(inputs, pools, observer)
        if (pools.rewards or pools.environments) and episodes != 0:
            _check_with_model(pools, loaded, inputs, scratch, episodes, observer)
    if loaded.config.worker.place == "local":
        for finding in machine_findings(loaded, this_machine(loaded.config.worker.gpus)):
            observer.warn(finding.detail)
    return inputs.steps


def _check_without_model(inputs: Inputs, pools: Pools, observer: CheckObserver) -> None:
    assert inputs.chat and inputs.data
    store, probes = inputs.data.train.examples, []
    # Made-up completions are single turns, which an episode's reward never gets.
    if pools.rewards and not pools.environments:
        encode = partial(inputs.chat.tokenizer.encode, add_special_tokens=False)
        probes = probe_reward(pools.rewards, store.take(range(min(2, len(store)))), encode)
    observer.read(inputs.chat, inputs.data, pools, probes)
    for warning in inputs.warnings:
        observer.warn(warning)
    _judge_probes(probes, observer)


def _check_with_model(
    pools: Pools,
    loaded: LoadedConfig,
    inputs: Inputs,
    scratch: Path,
    episodes: int | None,
    observer: CheckObserver,
) -> None:
    if not episodes and inputs.shape.parameters > LARGEST_ON_A_CPU and not this_machine().gpu:
        advice = f"To play episodes anyway: --episodes {EPISODES}"
        observer.say(f"\nThis model is slow without a GPU. {advice}")
        return
    try:
        with observer.status("playing episodes (--episodes 0 skips this)"):
            extent = (episodes, 1) if episodes else (EPISODES, ROUNDS)
            rollouts = play_trial(pools, loaded, inputs, scratch, *extent)
    except InputError as error:
        if episodes:
            raise
        observer.warn(f"No episodes were played. {error}")
        return
    assert inputs.chat
    observer.played(inputs.chat, rollouts)
    _judge_episodes(rollouts, loaded.config.rollout.group_size, observer)


def _judge_episodes(rollouts: Rollouts, group_size: int, observer: Observer) -> None:
    played = rollouts.flat
    if failed := [rollout for rollout in played if rollout.score.error]:
        account = (
            f"{len(failed)} of {count(len(played), 'episode')} failed:\n{failed[0].score.error}"
        )
        if len(failed) == len(played):
            raise InputError(account)
        observer.warn(account)
    if not rollouts.is_scored:
        return
    groups = len(rollouts.groups)
    if varied := groups - rollouts.flat_groups:
        share = f"{varied} of {count(groups, 'group')}"
        observer.say(f"Rewards differ within {share}: enough to learn from.")
    else:
        observer.warn(
            f"Rewards differ within no group of these {groups}, so there may be nothing to learn "
            f"from. Training compares {group_size} at a time over more rows, and --episodes tries "
            "more here. If none differ, give partial credit, or warm-start with SFT."
        )


def _judge_probes(probes: list[Probe], observer: Observer) -> None:
    if failed := [probe for probe in probes if probe.score.error]:
        account = (
            f"The reward failed on {len(failed)} of {len(probes)} completions, and a model can "
            f"write anything. On {clipped(failed[0].completion)}:\n{failed[0].score.error}"
        )
        if len(failed) == len(probes):
            raise InputError(account)
        observer.warn(account)
    elif len({probe.score.value for probe in probes}) == 1:
        observer.warn(
            "Every completion got the same reward. A reward teaches only where it differs."
        )


def clipped(text: str) -> str:
    return repr(text if len(text) <= SHOWN_CHARACTERS else "..." + text[-SHOWN_CHARACTERS:])

"""The part of `flash check` that plays a few episodes with the real model."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path

from flash.cli.output import console, number, say, table, warn
from flash.config.load import LoadedConfig
from flash.data.chat import Chat
from flash.environments.pools import Pools
from flash.errors import InputError, count
from flash.hardware.machine import this_machine
from flash.launch.inputs import Inputs
from flash.launch.trials import play_trial
from flash.rollouts.scored import Rollout, Rollouts

EPISODES, ROUNDS = 16, 4
LARGEST_ON_A_CPU = 1_000_000_000


def show_trial(
    pools: Pools, loaded: LoadedConfig, inputs: Inputs, scratch: Path, episodes: int | None
) -> None:
    if episodes == 0:
        return
    if not episodes and inputs.shape.parameters > LARGEST_ON_A_CPU and not this_machine().gpu:
        say(f"\nThis model is slow without a GPU. To play episodes anyway: --episodes {EPISODES}")
        return
    try:
        with console.status("playing episodes (--episodes 0 skips this)"):
            extent = (episodes, 1) if episodes else (EPISODES, ROUNDS)
            rollouts = play_trial(pools, loaded, inputs, scratch, *extent)
    except InputError as error:
        if episodes:
            raise
        warn(f"No episodes were played. {error}")
        return
    assert inputs.chat
    _print_extremes(inputs.chat, rollouts.flat)
    _print_groups(rollouts)
    _judge(rollouts, loaded.config.rollout.group_size)


def print_mask(chat: Chat, tokens: list[int], trained: Sequence[tuple[int, int]]) -> None:
    """A label in the margin shows the mask where colour cannot."""
    edges = [0, *(edge for span in trained for edge in span), len(tokens)]
    for index, (start, end) in enumerate(pairwise(edges)):
        label, style = ("trained", "bold green") if index % 2 else ("", "dim")
        # A line also ends where the mask changes, so real line breaks are spelt out.
        text = chat.spell(tokens[start:end]).replace("\n", "\\n\n")
        for line in filter(None, text.split("\n")):
            say(f"  {label:7} | {line}", style)


def _print_extremes(chat: Chat, rollouts: list[Rollout]) -> None:
    scored = [rollout for rollout in rollouts if rollout.score.value is not None]
    ranked = sorted(scored, key=lambda rollout: rollout.score.value or 0.0)
    shown = {"An episode": (ranked or rollouts)[0]}
    if ranked and ranked[0].score.value != ranked[-1].score.value:
        shown = {"The best episode": ranked[-1], "The worst": ranked[0]}
    for title, rollout in shown.items():
        parts = "".join(f", {name} {number(part)}" for name, part in rollout.score.parts.items())
        say(f"\n{title}: reward {number(rollout.score.value)}{parts}", "bold")
        sequence = rollout.as_sequence(1.0, 0.0)
        places = enumerate(sequence.trained.tolist())
        runs = [[p for _, p in run] for _, run in groupby(places, lambda at: at[1] - at[0])]
        print_mask(chat, sequence.tokens.tolist(), [(run[0], run[-1] + 1) for run in runs])


def _print_groups(rollouts: Rollouts) -> None:
    say("\nThe model's own episodes", "bold")
    table(
        (
            (
                group[0].example.place.rpartition("/")[2],
                "  ".join("error" if r.score.error else number(r.score.value) for r in group),
                " ".join(str(r.episode.turn_count if r.episode else 1) for r in group),
                str(sum(rollout.truncated for rollout in group)),
            )
            for group in filter(None, rollouts.groups)
        ),
        ("Row", "Rewards", "Turns", "Cut off"),
    )


def _judge(rollouts: Rollouts, group_size: int) -> None:
    played = rollouts.flat
    if failed := [rollout for rollout in played if rollout.score.error]:
        account = (
            f"{len(failed)} of {count(len(played), 'episode')} failed:\n{failed[0].score.error}"
        )
        if len(failed) == len(played):
            raise InputError(account)
        warn(account)
    if not rollouts.is_scored:
        return
    groups = len(rollouts.groups)
    if varied := groups - rollouts.flat_groups:
        say(f"Rewards differ within {varied} of {count(groups, 'group')}: enough to learn from.")
    else:
        warn(
            f"Rewards differ within no group of these {groups}, so there may be nothing to learn "
            f"from. Training compares {group_size} at a time over more rows, and --episodes tries "
            "more here. If none differ, give partial credit, or warm-start with SFT."
        )

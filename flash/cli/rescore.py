"""`flash runs rescore`."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from flash.cli.arguments import AsJson, RescoreWords, leading_path
from flash.display.output import (
    number,
    print_json,
    print_notes,
    quote_block,
    say,
    shortened,
    table,
    warn,
)
from flash.errors import count
from flash.remote.current import find_current_run
from flash.runs.catalog import named_step
from flash.runs.jsonl import Record

SIDES = ("before", "after")
GROUPS_FOR_EACH_EXAMPLE = 3


def show_rescoring(
    words: RescoreWords = None,
    steps: Annotated[
        str | None,
        typer.Option("--steps", "--step", metavar="RANGE", help="5, 5-20 or 5-. Default: all."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="train or eval. Default: both.")] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many completions to show.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Score a run's stored completions with an edited reward, and show what changes."""
    from flash.config.load import parse_assignment
    from flash.display.progress import waiting
    from flash.evaluation.rescoring.request import Request, step_range
    from flash.evaluation.rescoring.rescore import rescore

    name, assignments = leading_path(words, os.path.isdir)
    run = find_current_run(name, warn)
    chosen = step_range(named_step(name, run) if steps is None else steps)
    request = Request(run, dict(map(parse_assignment, assignments)), chosen, split)
    with waiting("reading the samples and the rows") as observe:
        result = rescore(request, observe)
    if as_json:
        print_json(result)
        return
    first, last = result["steps"]
    span = f"step {first}" if first == last else f"steps {first} to {last}"
    say(f"{result['run']}: {count(result['completions'], 'completion')} of {span}", "bold")
    say(f"Scored with {request.reward}\n", "dim")
    _print_means(result)
    _print_groups(result, examples * GROUPS_FOR_EACH_EXAMPLE)
    for moved in result["moved"][:examples]:
        _print_moved(moved)
    if error := result["after"]["first_error"]:
        say(f"\nThe first error:\n{error}", "red")
    _print_verdict(result)


def _print_means(result: Record) -> None:
    before, after = (result[side] for side in SIDES)
    means = [("reward", before["mean"], after["mean"])] + [
        (f"  {name}", before["parts"].get(name), after["parts"].get(name))
        for name in before["parts"] | after["parts"]
    ]
    rows = [
        (name, number(old), number(new), "" if None in (old, new) else number(new - old, "+"))
        for name, old, new in means
    ]
    for key in ("errors", "unscored", "flat_groups"):
        old, new = before[key], after[key]
        rows.append((key.replace("_", " "), f"{old:,}", f"{new:,}", f"{new - old:+,}"))
    table(rows, ("", *SIDES, "change"))


def _print_groups(result: Record, shown: int) -> None:
    groups = result["changed_groups"]
    if not (groups and shown):
        return
    # Some of each kind, since the rare kind is the one to look at.
    seen: Counter[str] = Counter()

    def turn(group: Record) -> int:
        seen[group["change"]] += 1
        return seen[group["change"]]

    say()
    table(
        (
            (
                group["step"],
                Path(group["row"]).name,
                group["change"],
                "  ->  ".join(" ".join(map(_brief, group[side])) for side in SIDES),
            )
            for group in sorted(sorted(groups, key=turn)[:shown], key=lambda g: g["step"])
        ),
        ("Step", "Row", "Group", "Rewards"),
    )
    if len(groups) > shown:
        say(f"These are {shown} of {len(groups):,}. --json lists them all.", "dim")


def _print_moved(moved: Record) -> None:
    change = " -> ".join(
        "error" if moved[s]["error"] else number(moved[s]["reward"]) for s in SIDES
    )
    say(f"\nStep {moved['step']}, {moved['split']}: {Path(moved['row']).name}, {change}", "bold")
    quote_block(shortened(moved["prompt"]))
    parts = (f"{name} {number(part)}" for name, part in moved["after"]["parts"].items())
    say("  ".join(["completion", *parts]), "green")
    quote_block(shortened(moved["completion"]))
    print_notes(moved["after"]["notes"])


def _print_verdict(result: Record) -> None:
    completions = count(result["completions"], "completion")
    if not result["completions"]:
        say("\nNothing could be scored again.", "bold yellow")
    elif result["changed"]:
        say(f"\nThe reward changed for {result['changed']:,} of {completions}.", "bold")
        kinds = Counter(group["change"] for group in result["changed_groups"])
        if result["groups"]:
            account = ", ".join(f"{n:,} {kind}" for kind, n in kinds.most_common())
            say(f"Of {count(result['groups'], 'group')}: {account or 'all rank as before'}.")
    elif result["changed_parts"]:
        changed = f"{result['changed_parts']:,} of {completions}"
        say(f"\nEvery reward is the same. The parts changed for {changed}.", "bold")
    else:
        say("\nNo change: every reward and part is the same.", "bold green")


def _brief(reward: float | None) -> str:
    return "n/a" if reward is None else f"{reward:.4g}"

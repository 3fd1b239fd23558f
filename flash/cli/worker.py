"""`flash worker`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flash.cli import completion
from flash.cli.arguments import AsJson, ConfigCommand, Words, leading_path, load
from flash.config.algorithms import ALGORITHMS, AlgorithmSpec, algorithm_spec
from flash.display.output import duration, print_json, say, table, warn
from flash.errors import InputError, count
from flash.launch.warm import control
from flash.units import gib

IDLE_MINUTES = 30
app = typer.Typer(
    help="Keep a model loaded, so that later commands start at once.", no_args_is_help=True
)


@app.command(cls=ConfigCommand)
def start(
    words: Words = None,
    algorithm: Annotated[
        str | None,
        typer.Option(
            help="What to load for. Default: the one that the config suits.",
            autocompletion=completion.algorithms,
        ),
    ] = None,
    idle_minutes: Annotated[
        float, typer.Option(help="It ends after this long without a command.")
    ] = IDLE_MINUTES,
    as_json: AsJson = False,
) -> None:
    """Load a config's model, and leave it for train, eval, check and chat."""
    if not 0 < idle_minutes < float("inf"):
        raise InputError(f"--idle-minutes is {idle_minutes:g}. It should be a number above 0.")
    loaded = load(algorithm or _likely_algorithm(words), words)
    from flash.display.progress import waiting
    from flash.launch.warm import starting

    with waiting("starting the worker") as observe:
        starting.start(loaded, idle_minutes, observe)
    if as_json:
        return status(as_json)
    say(f"The warm worker holds {loaded.config.model}.", "bold green")
    say(f"It ends after {idle_minutes:g} idle minutes, or with 'flash worker stop'.")
    return None


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show what the worker holds, and when it will end."""
    found = control.summary(control.status())
    if as_json:
        return print_json(found)
    if not found["running"]:
        return say("No warm worker is running. Start one with 'flash worker start'.")
    if found["state"] == "starting":
        return say(f"The warm worker is starting, as process {found['pid']}.")
    on_gpu = f", and {gib(size)} on the GPU" if (size := found["gpu_memory_bytes"]) else ""
    ends = f"after {found['idle_minutes']:g} idle minutes"
    if found["state"] == "stopping":
        ends = "when that is done"
    elif found["state"] == "idle":
        ends += f", in {duration(found['ends_in_seconds'])}"
    rows = {
        "State": f"busy with {found['busy_with']}" if found["busy_with"] else "idle",
        "Ends": ends,
        "Model": f"{found['model']}, on the {found['backend']} backend",
        "Loaded": ", ".join(found["loaded"]) or "nothing, until the next command that suits it",
        "Memory": gib(found["memory_bytes"]) + on_gpu,
        "Served": count(found["served"], "command"),
        "Process": f"{found['pid']}, of Flash {found['version']}",
    }
    table(rows.items())
    if reason := found["unusable_because"]:
        warn(f"Commands from here will not use it: {reason}")
    return None


@app.command()
def stop(
    now: Annotated[
        bool,
        typer.Option("--now", help="Even if busy. A run goes on from its newest checkpoint."),
    ] = False,
) -> None:
    """End the worker, and free its memory."""
    if (found := control.stop(now)) is None:
        say("No warm worker is running.")
    elif user := found["user"]:
        say(f"The warm worker is busy with {user['purpose']}, and will end after that. See --now.")
    else:
        say("The warm worker has ended.")


def _likely_algorithm(words: list[str] | None) -> str:
    """The first whose traits suit the config."""
    from flash.config.load import DEFAULT_FILES, Draft
    from flash.config.rules import is_scored

    name, assignments = leading_path(words, os.path.isfile)
    name = name or next(filter(os.path.isfile, DEFAULT_FILES), None)
    draft = Draft.read(Path(name) if name else None).assigned(assignments)
    first = next(iter(ALGORITHMS))
    if not draft.given:
        return first  # Loading then says that there is no config.
    config = draft.parsed(first)
    has_teacher = bool(config.teacher.model or config.teacher.url)

    def suits(spec: AlgorithmSpec) -> tuple[bool, ...]:
        return (
            spec.has_teacher == has_teacher,
            spec.generates == (has_teacher or is_scored(config)),
            spec.section in draft.given,
        )

    return max(map(algorithm_spec, ALGORITHMS), key=suits).name

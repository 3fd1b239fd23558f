"""The `flash` command."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from flash import __version__
from flash.errors import FlashError

app = typer.Typer(
    help="Post-train a language model from a short config, and get a working LoRA adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
runs_app = typer.Typer(help="Look at runs.", no_args_is_help=True)
app.add_typer(runs_app, name="runs")

Algo = Annotated[str, typer.Argument(metavar="ALGO", help="sft, grpo or opd")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A config file (default: flash.yaml, then config.yaml), and values to set over it.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"flash {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a working config, reward and data to edit."""
    from flash.cli.init import init_project

    init_project(folder)


@app.command()
def check(algorithm: Algo, words: Words = None) -> None:
    """Try the data and the reward, without training."""
    from flash.cli.arguments import load

    loaded = load(algorithm, words)
    from flash.cli.check import check_inputs

    check_inputs(loaded)


@app.command()
def plan(
    algorithm: Algo,
    words: Words = None,
    gpu: Annotated[str | None, typer.Option(help="Plan for this card, on any machine.")] = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for this many cards.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a run would be set up, and why."""
    from flash.cli.arguments import load

    loaded = load(algorithm, words, gpu, gpus)
    from flash.cli.plan import show_plan

    show_plan(loaded, as_json)


@app.command()
def train(
    algorithm: Algo,
    words: Words = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and stop.")] = False,
) -> None:
    """Train a LoRA adapter."""
    from flash.cli.arguments import load, refuse_used_output

    loaded = load(algorithm, words)
    refuse_used_output(loaded)
    from flash.cli.train import run_training

    run_training(loaded, dry_run)


@app.command()
def gpus(as_json: AsJson = False) -> None:
    """List this machine's GPUs, and the cards that Flash can plan for."""
    from flash.cli.gpus import show_gpus

    show_gpus(as_json)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check that this machine is ready to train."""
    from flash.cli.doctor import show_findings

    raise typer.Exit(0 if show_findings(as_json) else 1)


@runs_app.command("list")
def runs_list(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Default: runs")] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder, newest first."""
    from flash.cli.runs import show_runs

    show_runs(folder, as_json)


@runs_app.command("show")
def runs_show(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A directory or name. Default: the newest."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show one run's state and results."""
    from flash.cli.runs import show_run

    show_run(run, as_json)


def main() -> None:
    # So that scratch files are cleaned up, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="flash")
    except FlashError as error:
        from flash.cli.output import complain

        complain(str(error))
        sys.exit(error.exit_code)

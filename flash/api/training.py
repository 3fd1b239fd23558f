"""`flash.plan` and `flash.train`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import get_args

from flash.api.results import Plan
from flash.api.run import Run
from flash.api.values import PathLike, Values, plain
from flash.cli.arguments import refuse_used_output
from flash.cli.output import hushed
from flash.config.load import PYTHON, Draft, LoadedConfig, load_config, load_draft
from flash.config.rules import keep_secrets
from flash.config.schema import Algorithm
from flash.errors import InputError
from flash.redact import redact_values
from flash.runs.catalog import new_run


def plan(
    algorithm: Algorithm,
    config: PathLike | Values | None = None,
    values: Values | None = None,
    *,
    gpu: str | None = None,
    gpus: int | None = None,
) -> Plan:
    """How a run would be set up, and why. The arguments are `train`'s, and a card to plan for."""
    worker: dict[str, object] = {} if gpu is None else {"worker.gpu": gpu, "worker.backend": "verl"}
    worker |= {} if gpus is None else {"worker.gpus": gpus}
    loaded = _load(algorithm, config, {**(values or {}), **worker})
    from flash.cli.plan import plan_anywhere, plan_json

    return Plan.of(redact_values(plan_json(*plan_anywhere(loaded))))


def train(
    algorithm: Algorithm,
    config: PathLike | Values | None = None,
    values: Values | None = None,
    *,
    quiet: bool = False,
) -> Run:
    """Trains an adapter, and returns its run. Raises InputError or RunError if there is none.

    `config` is a file (by default flash.yaml), or the whole config. `values` are set over it.
    """
    loaded = _load(algorithm, config, values or {})
    refuse_used_output(loaded)
    from flash.cli.train import run_training

    output = Path(loaded.config.output or new_run(algorithm).path)
    try:
        with hushed(quiet):
            run_training(loaded.with_values({"output": str(output)}, PYTHON), dry_run=False)
    finally:
        if loaded.config.output is None:
            with suppress(OSError):
                output.rmdir()  # Only if the input was refused, and it is still empty.
    return Run(output)


def _load(algorithm: Algorithm, config: PathLike | Values | None, values: Values) -> LoadedConfig:
    if algorithm not in get_args(Algorithm):
        choices = ", ".join(get_args(Algorithm))
        raise InputError(f"{algorithm!r} is not an algorithm. Name one first: {choices}.")
    if isinstance(config, Mapping):
        draft = Draft.read(None).set(plain(config), PYTHON).set(plain(values), PYTHON)
        loaded = load_draft(algorithm, draft)
    else:
        loaded = load_config(algorithm, None if config is None else Path(config), (), plain(values))
    keep_secrets(loaded.config)
    return loaded

"""`flash.plan` and `flash.train`."""

from collections.abc import Mapping
from pathlib import Path

from flash import launch
from flash.api.results import Plan
from flash.api.run import Run
from flash.api.values import PathLike, Values, plain
from flash.config.algorithms import ALGORITHMS
from flash.config.load import PYTHON, Draft, LoadedConfig, load_config, load_draft
from flash.config.rules import keep_secrets
from flash.display.observer import ConsoleObserver
from flash.display.output import hushed
from flash.display.plan import plan_json
from flash.errors import InputError
from flash.redact import redact_values


def plan(
    algorithm: str,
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
    return Plan.of(redact_values(plan_json(*launch.plan(loaded))))


def train(
    algorithm: str,
    config: PathLike | Values | None = None,
    values: Values | None = None,
    *,
    quiet: bool = False,
) -> Run:
    """Trains an adapter, and returns its run. Raises InputError or RunError if there is none.

    `config` is a file (by default flash.yaml), or the whole config. `values` are set over it.
    """
    loaded = _load(algorithm, config, values or {})
    with hushed(quiet):
        return Run(launch.train(loaded, ConsoleObserver()).path)


def _load(algorithm: str, config: PathLike | Values | None, values: Values) -> LoadedConfig:
    if algorithm not in ALGORITHMS:
        choices = ", ".join(ALGORITHMS)
        raise InputError(f"{algorithm!r} is not an algorithm. Name one first: {choices}.")
    if isinstance(config, Mapping):
        draft = Draft.read(None).set(plain(config), PYTHON).set(plain(values), PYTHON)
        loaded = load_draft(algorithm, draft)
    else:
        loaded = load_config(algorithm, None if config is None else Path(config), (), plain(values))
    keep_secrets(loaded.config)
    return loaded

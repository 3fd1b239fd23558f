"""Checks a remote run here, as far as this machine can, before anything is queued or rented."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from flash.backends.verl.raw_overrides import RawOverrides
from flash.config.load import LoadedConfig
from flash.config.paths import data_files
from flash.errors import InputError
from flash.hardware.gpus import Gpu
from flash.launch.checks import check_pools, trial_pools
from flash.launch.inputs import Inputs, read_inputs
from flash.launch.observer import OnRows
from flash.launch.planning import PlannedRun, machine_of, named_gpu, plan_on
from flash.launch.rental import Rental, choose_rental
from flash.remote.named_paths import named_paths
from flash.remote.ray.api import RayApi
from flash.remote.ray.needs import largest_card
from flash.remote.store import Unreachable


@dataclass(frozen=True)
class Preview:
    loaded: LoadedConfig
    inputs: Inputs | None = None
    """None if only the worker can read them."""
    planned: PlannedRun | None = None
    """None too if the card is not known yet. The worker plans again, for the one it has."""
    rental: Rental | None = None
    warnings: list[str] = field(default_factory=list)


def preview(
    loaded: LoadedConfig,
    scratch: Path,
    will_train: bool,
    steps_done: int = 0,
    on_rows: OnRows | None = None,
) -> Preview:
    """Without `will_train` there is always a plan, or a refusal."""
    uses_verl = loaded.config.worker.backend != "embedded"
    if uses_verl and loaded.config.verl_overrides:
        loaded = RawOverrides(loaded).mirrored_config()
    worker, card = loaded.config.worker, named_gpu(loaded)
    kept = loaded.origins.snapshot.holds if loaded.origins.snapshot else Path.exists
    named = named_paths(loaded.config)
    if absent := next((key for key, at in named if not (data_files(at) or kept(Path(at)))), None):
        if will_train:
            return Preview(loaded)
        problem = f"'{absent}' is only on the cluster. To plan here, name a copy."
        raise loaded.origins.refuse(absent, problem)
    if worker.place == "ray" and uses_verl and not (card or will_train):
        card = _card_of_the_cluster(loaded)
    inputs = read_inputs(loaded, scratch, will_train, on_rows)
    # The worker gets the commits that were checked here, however long the job is queued.
    loaded = replace(loaded, config=inputs.pinned(loaded.config))
    warnings = _try_the_environment(loaded, inputs) if will_train else []
    if worker.place == "skypilot":
        try:
            rental = choose_rental(loaded, inputs, steps_done)
            return Preview(loaded, inputs, rental.planned, rental, warnings)
        except Unreachable as error:
            if will_train or card is None:
                raise InputError(str(error)) from None
            warnings.append(f"There is no estimate of the cost. {error}")
    if uses_verl and card is None:
        return Preview(loaded, inputs, warnings=warnings)
    planned = plan_on(machine_of(card, loaded), uses_verl, loaded, inputs)
    return Preview(loaded, inputs, planned, warnings=warnings)


def _card_of_the_cluster(loaded: LoadedConfig) -> Gpu:
    try:
        card = largest_card(RayApi(loaded.config.worker.address or "").nodes())
        problem = "The cluster has no card that Flash knows, at present."
    except Unreachable as error:
        card, problem = None, str(error)
    if card is None:
        raise InputError(f"{problem}\n  To plan for a card by name, set worker.gpu.")
    return card


def _try_the_environment(loaded: LoadedConfig, inputs: Inputs) -> list[str]:
    try:
        with trial_pools(loaded) as pools:
            return check_pools(pools, loaded, inputs)
    except InputError as error:
        # The worker may well have a package, a file, a variable or a server that is not here.
        lacks = ("NotFoundError", "ImportError", "KeyError", "MCP server")
        if not any(lack in str(error) for lack in lacks):
            raise
        return [f"The environment will first be tried on the worker. Here: {error}"]
    return []

"""Which card to rent, and what the run should cost on it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from flash.config.load import LoadedConfig
from flash.config.worker import WorkerConfig
from flash.errors import InputError
from flash.hardware.gpus import CATALOGUE, Gpu, lookup_gpu, why_no_verl
from flash.launch.inputs import Inputs
from flash.launch.planning import PlannedRun, machine_of, named_gpu, plan_on
from flash.remote.host import SAVING_SECONDS, UNSEEN_SECONDS
from flash.remote.skypilot import cli as sky_cli

PRICE_ROOM = 1.25
"""The cheapest region may be full, so SkyPilot may pay this many times the listed price."""
STARTUP_SECONDS = 120
DOWNLOAD_BYTES_A_SECOND = 200e6
RUNNERS_UP = 3


@dataclass(frozen=True)
class Offer:
    gpu: Gpu
    accelerator: str
    """SkyPilot's name for it."""
    cloud: str
    price: float
    """Of the whole machine, in US dollars an hour."""

    @property
    def highest_price(self) -> float:
        return round(self.price * PRICE_ROOM, 4)


@dataclass(frozen=True)
class Rental:
    offer: Offer
    planned: PlannedRun
    seconds: float
    runners_up: tuple["Rental", ...] = ()

    @property
    def accelerator(self) -> str:
        return self.offer.accelerator

    @property
    def highest_price(self) -> float:
        return self.offer.highest_price

    @property
    def weight_bytes(self) -> int:
        return _weight_bytes(self.planned.inputs)

    @property
    def cost(self) -> float:
        return self.offer.price * self.seconds / 3600

    @property
    def max_seconds(self) -> float | None:
        """The time that worker.max_cost buys, at the highest price that may be paid."""
        cap = self.planned.loaded.config.worker.max_cost
        return cap and 3600 * cap / self.offer.highest_price

    def as_json(self) -> dict[str, Any]:
        return self._summary() | {"runners_up": [other._summary() for other in self.runners_up]}

    def _summary(self) -> dict[str, Any]:
        return {
            "gpu": self.offer.gpu.key,
            "accelerator": self.offer.accelerator,
            "cloud": self.offer.cloud,
            "dollars_an_hour": self.offer.price,
            "estimated_seconds": round(self.seconds),
            "estimated_dollars": round(self.cost, 2),
        }

    def check_cap(self) -> None:
        loaded = self.planned.loaded
        if self.max_seconds and self.seconds + SAVING_SECONDS > self.max_seconds:
            needed = self.offer.highest_price * (self.seconds + SAVING_SECONDS) / 3600
            raise loaded.origins.refuse(
                "worker.max_cost",
                f"the run is estimated at ${self.cost:,.2f}, and up to ${needed + 0.005:,.2f} in "
                f"a dearer region, but worker.max_cost is {loaded.config.worker.max_cost:g}. "
                "Raise it, or shorten the run with train.steps or train.max_minutes.",
            )


def choose_rental(loaded: LoadedConfig, inputs: Inputs, steps_done: int = 0) -> Rental:
    """The card on which the whole run should cost least."""
    worker, wanted = loaded.config.worker, named_gpu(loaded)
    clouds = None if worker.infra else sky_cli.enabled_clouds()
    if clouds == set():
        raise InputError("SkyPilot can use no cloud. 'sky check' shows what each one needs.")
    offers = cheapest_offers(sky_cli.accelerators(worker.infra), clouds, worker)
    refusals: dict[Gpu, InputError] = {}
    starting, priced = _starting_seconds(inputs), []
    for offer in (offer for offer in offers if wanted in (None, offer.gpu)):
        try:
            machine = machine_of(offer.gpu, loaded)
            planned = plan_on(machine, worker.backend != "embedded", loaded, inputs)
        except InputError as refusal:
            refusals[offer.gpu] = refusal
        else:
            training = planned.training_seconds(steps_done)
            rental = Rental(offer, planned, starting + planned.within_time_limit(training))
            # As if with no time limit, which would favour a slow card for leaving steps undone.
            priced.append((offer.price * (starting + training), rental))
    if priced:
        best, *others = (rental for _, rental in sorted(priced, key=lambda one: one[0]))
        return replace(best, runners_up=tuple(others[:RUNNERS_UP]))
    if refusals:
        raise refusals[max(refusals, key=lambda gpu: gpu.memory_bytes)]
    usable = (offer.gpu.key for offer in offers if not why_no_verl(offer.gpu))
    listed = ", ".join(usable) or "no card that Flash knows"
    raise loaded.origins.refuse(
        "worker.gpu",
        f"SkyPilot lists no price for {worker.gpus} x {wanted.name if wanted else 'any GPU'}"
        f"{' on spot' * worker.spot} in {worker.infra or ', '.join(sorted(clouds or ()))}. It "
        f"has: {listed}. Change worker.gpu, worker.gpus or worker.infra.",
    )


def cheapest_offers(
    machines: Iterable[dict[str, Any]], clouds: set[str] | None, worker: WorkerConfig
) -> list[Offer]:
    """One for each card, cheapest first."""
    offers = []
    for machine in machines:
        name, price = machine["accelerator_name"], machine["spot_price" if worker.spot else "price"]
        is_usable = clouds is None or machine["cloud"].lower() in clouds
        # A price that is not known is NaN, or 0 on a cluster of one's own.
        is_priced = price is not None and price > 0
        if is_usable and is_priced and machine["accelerator_count"] == worker.gpus:
            offers += [Offer(gpu, name, machine["cloud"], price)] if (gpu := _card(name)) else []
    cheapest: dict[Gpu, Offer] = {}
    for offer in sorted(offers, key=lambda offer: offer.price):
        cheapest.setdefault(offer.gpu, offer)
    return list(cheapest.values())


def _card(accelerator: str) -> Gpu | None:
    name = re.sub(r"(?i)-(nvlink|mega|wk|maxq)\b", "", accelerator)
    # Without a size, SkyPilot means the smaller A100, and Flash the larger.
    if re.fullmatch(r"(?i)a100(-sxm\d?|-pcie)?", name):
        return CATALOGUE["a100-40gb"]
    return lookup_gpu(name)


def _weight_bytes(inputs: Inputs) -> int:
    return sum(2 * model.parameters for model in (inputs.shape, inputs.workload.teacher) if model)


def _starting_seconds(inputs: Inputs) -> float:
    return UNSEEN_SECONDS + STARTUP_SECONDS + _weight_bytes(inputs) / DOWNLOAD_BYTES_A_SECOND

"""A plan, for people and as JSON."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from flash import launch
from flash.display.output import duration, print_json, say, table, warn
from flash.errors import count
from flash.runs.jsonl import Record
from flash.units import gib

if TYPE_CHECKING:
    from flash.config.load import LoadedConfig
    from flash.launch.planning import PlannedRun
    from flash.launch.rental import Rental


def show_plan(loaded: LoadedConfig, as_json: bool) -> None:
    planned, rental = launch.plan(loaded)
    if as_json:
        print_json(plan_json(planned, rental))
    else:
        print_plan(planned, rental)


def plan_json(planned: PlannedRun, rental: Rental | None) -> Record:
    plan = planned.as_json() | {"rental": rental and rental.as_json()}
    if rental and plan["estimate"]:
        plan["estimate"] |= {"run_seconds": round(rental.seconds), "cost": round(rental.cost, 2)}
    return plan


def print_rental(rental: Rental) -> None:
    offer, worker = rental.offer, rental.planned.loaded.config.worker
    say(
        f"To rent: {worker.gpus} x {offer.gpu.name}{' on spot' * worker.spot}, listed at "
        f"${offer.price:,.2f} an hour on {offer.cloud}"
    )
    say(f"Estimated time: {duration(rental.seconds)}. Estimated cost: ${rental.cost:,.2f}.", "bold")
    if rental.max_seconds:
        say(f"worker.max_cost stops it after {duration(rental.max_seconds)} on rented machines.")
    if rental.runners_up:
        say()
        rows = (
            (r.offer.gpu.key, f"${r.offer.price:,.2f}", duration(r.seconds), f"${r.cost:,.2f}")
            for r in rental.runners_up
        )
        table(rows, ("Another worker.gpu", "An hour", "Time", "Cost"))


def print_headline(planned: PlannedRun) -> None:
    plan, inputs, load = planned.plan, planned.inputs, planned.inputs.workload
    place = f"{plan.gpus} x {plan.gpu.name}" if plan.gpu else plan.trainer.device
    place += f" in {planned.machine.nodes} nodes" * (planned.machine.nodes > 1)
    name = f"{planned.loaded.algorithm.upper()} of {inputs.shape.name}"
    name += f" in {inputs.shape.quantization}" * inputs.shape.is_quantized
    if inputs.teacher:
        name += f" from {Path(planned.loaded.config.teacher.model or '').name}"
    if load.teacher and load.teacher.is_quantized:
        name += f" in {load.teacher.quantization}"
    say(f"{name} on {place}, with the {plan.backend} backend", "bold")
    batch = f"{count(load.prompts_per_step, 'row')} of up to {load.prompt_tokens:,} tokens"
    if load.generates:
        batch = (
            f"{count(load.prompts_per_step, 'prompt')} x {count(load.group_size, 'completion')} "
            f"of up to {load.completion_tokens:,} tokens"
        )
    if data := inputs.data and inputs.data.train.measures:
        say(f"{count(data.rows, 'row')}, read as {data.format}")
    say(f"{count(inputs.steps, 'step')} of {batch}")


def print_plan(planned: PlannedRun, rental: Rental | None = None) -> None:
    """The decisions come first, and the Hydra overrides that follow from them last."""
    print_headline(planned)
    say()
    rows = (
        (name, str(s.value).lower() if isinstance(s.value, bool) else s.value, s.reason)
        for name, s in planned.plan.settings.items()
    )
    table(rows, ("Setting", "Value", "Why"))
    memory = planned.plan.memory
    say(f"\nEstimated peak memory: {gib(memory.peak)} of {gib(memory.capacity)}", "bold")
    table((f"  {name.replace('_', ' ')}", gib(size)) for name, size in memory.parts.items())
    if host := planned.plan.host_memory:
        of = f" of {gib(host.capacity)}" if host.capacity else ", which the machine must have"
        each = " on each node" * (planned.machine.nodes > 1)
        say(f"\nEstimated host memory{each}: {gib(host.peak)}{of}", "bold")
        table((f"  {name.replace('_', ' ')}", gib(size)) for name, size in host.parts.items())
    if estimate := planned.estimate:
        whole = "" if rental else f", and {duration(estimate['run_seconds'])} in all"
        say(f"\nEstimated time: {estimate['step_seconds']:,.1f} s a step{whole}", "bold")
        if planned.inputs.workload.generates:
            say("  That is with every completion at its limit, and no wait for the reward.")
    for warning in planned.warnings:
        warn(warning)
    if rental:
        say()
        print_rental(rental)
    if planned.overrides:
        say("\nHydra overrides", "bold")
        for override in planned.overrides:
            say(f"  {override}")

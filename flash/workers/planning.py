"""Chooses the backend and the machine to plan for, and makes the plan."""

from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from flash.backends.verl.overrides import verl_settings
from flash.backends.verl.raw_overrides import RawOverrides
from flash.config.load import LoadedConfig
from flash.errors import InputError, count
from flash.plan.embedded import plan_embedded
from flash.plan.facts import Machine
from flash.plan.gpus import Gpu, find_gpu
from flash.plan.settings import Plan
from flash.plan.support import check_vllm_support
from flash.plan.verl import plan_verl
from flash.workers.hosting import host_folder
from flash.workers.inputs import Inputs, placed_refusals, read_inputs
from flash.workers.machine import this_machine

_RENTAL_KEYS = ("image", "infra", "spot", "max_cost")


@dataclass(frozen=True)
class PlannedRun:
    loaded: LoadedConfig
    inputs: Inputs
    machine: Machine
    plan: Plan
    overrides: list[str]
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        inputs = self.inputs
        return {
            "algorithm": self.loaded.algorithm,
            "steps": inputs.steps,
            **self.plan.as_json(),
            "nodes": self.machine.nodes,
            "overrides": self.overrides,
            "data": inputs.data.as_json() if inputs.data else None,
            "model": vars(inputs.shape),
            "workload": asdict(inputs.workload),
            "teacher": vars(inputs.workload.teacher) if inputs.workload.teacher else None,
            "adapter": vars(inputs.adapter),
            "warnings": self.warnings,
        }


def plan_run(loaded: LoadedConfig, scratch: Path, will_train: bool) -> PlannedRun:
    raw = RawOverrides(loaded)
    machine, uses_verl = choose_machine(loaded, will_train)
    if uses_verl and loaded.config.verl_overrides:
        loaded = raw.mirrored_config()
        machine, _ = choose_machine(loaded, will_train)
    return plan_on(machine, uses_verl, loaded, read_inputs(loaded, scratch, will_train))


def plan_on(machine: Machine, uses_verl: bool, loaded: LoadedConfig, inputs: Inputs) -> PlannedRun:
    config, raw = loaded.config, RawOverrides(loaded)
    with placed_refusals(loaded):
        if uses_verl and inputs.workload.generates:
            check_vllm_support(inputs.shape, inputs.adapter, inputs.workload)
        planner = plan_verl if uses_verl else plan_embedded
        plan = planner(inputs.shape, inputs.workload, machine, config.engine)
    pinned = config.engine.model_dump(exclude_none=True)
    unused = [f"engine.{name}" for name in pinned if name not in plan.settings]
    overrides = []
    if uses_verl:
        settings = verl_settings(
            loaded.algorithm, config, plan, inputs.model_folder, inputs.adapter, inputs.steps
        )
        overrides = raw.after(settings)
    elif config.verl_overrides:
        unused.append("verl_overrides")
    if config.worker.place != "skypilot":
        unused += [f"worker.{name}" for name in _RENTAL_KEYS if getattr(config.worker, name)]
    warnings = inputs.warnings + raw.warnings
    if unused:
        warnings.append(f"This run, on the {plan.backend} backend, ignores {', '.join(unused)}.")
    return PlannedRun(loaded, inputs, machine, plan, overrides, warnings)


def choose_machine(loaded: LoadedConfig, will_train: bool) -> tuple[Machine, bool]:
    """The machine to plan for, and whether the backend is verl."""
    worker, refuse = loaded.config.worker, loaded.origins.refuse
    here = this_machine(worker.gpus)
    if will_train and worker.place != "local":
        _check_hosted(loaded, here)
    is_this_card = here.gpu and here.gpu.name == worker.gpu and here.nodes == worker.nodes
    if not is_this_card and (named := named_gpu(loaded)):
        if not will_train:
            return machine_of(named, loaded), True
        if here.gpu is None or here.gpu.key != named.key:
            raise refuse(
                "worker.gpu",
                f"worker.gpu is {named.name}, but this machine has "
                f"{here.gpu.name if here.gpu else 'no NVIDIA GPU'}. Run Flash on that card's "
                "machine, or set worker.gpu=null to train here.",
            )
    if worker.nodes > here.nodes:
        raise refuse(
            "worker.nodes",
            f"worker.nodes is {worker.nodes}, which takes a Ray cluster. Set worker.address, or "
            "plan for one with 'flash plan --gpu NAME'.",
        )
    if worker.gpus > max(1, here.gpus // here.nodes):
        raise refuse(
            "worker.gpus",
            f"worker.gpus is {worker.gpus}, but this machine has {count(here.gpus, 'NVIDIA GPU')}. "
            "Lower it, or plan for another machine with 'flash plan --gpu NAME'.",
        )
    if worker.backend == "verl" and here.gpu is None:
        raise refuse(
            "worker.backend",
            "verl needs an NVIDIA GPU, and this machine has none. Set worker.backend=embedded, "
            "or plan for another machine with 'flash plan --gpu NAME'.",
        )
    uses_verl = worker.backend != "embedded" and here.gpu is not None
    if uses_verl and will_train and not (find_spec("verl") and find_spec("vllm")):
        raise InputError(
            "This machine has an NVIDIA GPU, but verl and vLLM are not installed. Run "
            "pip install '.[gpu]' in Flash's folder, or set worker.backend=embedded."
        )
    return here, uses_verl


def named_gpu(loaded: LoadedConfig) -> Gpu | None:
    try:
        return find_gpu(name) if (name := loaded.config.worker.named_gpu) else None
    except InputError as error:
        raise loaded.origins.refuse("worker.gpu", str(error)) from None


def machine_of(gpu: Gpu | None, loaded: LoadedConfig) -> Machine:
    """A machine elsewhere, of which only the card is known."""
    worker = loaded.config.worker
    return Machine(gpu, worker.gpus * worker.nodes, nodes=worker.nodes)


def _check_hosted(loaded: LoadedConfig, here: Machine) -> None:
    worker = loaded.config.worker
    if host_folder() is None:
        raise loaded.origins.refuse(
            "worker.kind",
            f"this run is meant for a {worker.place} worker. Start it with 'flash train', or set "
            "worker.kind=local.",
        )
    if here.gpu is None and worker.backend != "embedded":
        raise InputError(
            "nvidia-smi finds no GPU on the worker. Check its driver, and that its container is "
            "given the GPUs, or set worker.backend=embedded."
        )

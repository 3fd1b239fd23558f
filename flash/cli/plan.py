"""`flash plan`."""

from pathlib import Path

from flash.cli.output import print_json, say, table, warn
from flash.config.load import LoadedConfig
from flash.errors import count
from flash.plan.settings import gib
from flash.workers.inputs import scratch_folder
from flash.workers.planning import PlannedRun, plan_run


def show_plan(loaded: LoadedConfig, as_json: bool) -> None:
    with scratch_folder() as scratch:
        planned = plan_run(loaded, scratch, will_train=False)
    if as_json:
        print_json(planned.as_json())
    else:
        print_plan(planned)


def print_headline(planned: PlannedRun) -> None:
    plan, inputs, load = planned.plan, planned.inputs, planned.inputs.workload
    place = f"{plan.gpus} x {plan.gpu.name}" if plan.gpu else plan["device"]
    name = f"{planned.loaded.algorithm.upper()} of {inputs.shape.name}"
    if inputs.teacher:
        name += f" from {Path(planned.loaded.config.teacher.model or '').name}"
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


def print_plan(planned: PlannedRun) -> None:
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
    if planned.overrides:
        say("\nHydra overrides", "bold")
        for override in planned.overrides:
            say(f"  {override}")
    for warning in planned.warnings:
        warn(warning)

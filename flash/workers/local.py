"""Runs a planned run on this machine."""

import platform
from contextlib import AbstractContextManager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from flash import __version__
from flash.backends.launch import backend_launch, launch_for
from flash.config.documents import dump_yaml
from flash.config.load import LoadedConfig
from flash.config.schema import VARIANTS
from flash.errors import RunError
from flash.models.files import fetch_weights
from flash.runs.catalog import new_run
from flash.runs.directory import RunDirectory, now
from flash.runs.events import Events
from flash.runs.failures import describe
from flash.runs.redact import redact_values
from flash.runs.standby import standing_by
from flash.runs.supervisor import Observer, supervise
from flash.training.job import Job
from flash.training.loop import publish_adapter
from flash.workers.planning import PlannedRun, choose_machine

PACKAGES = ("torch", "transformers", "peft", "verl", "vllm", "ray")


def backend_standing_by(loaded: LoadedConfig, scratch: Path) -> AbstractContextManager[None]:
    """The backend imports its libraries while this process reads the model and the data."""
    machine, uses_verl = choose_machine(loaded, will_train=True)
    backend = "verl" if uses_verl else "embedded"
    return standing_by(
        backend_launch(backend, loaded.algorithm, machine.gpus, machine.cpus, scratch)
    )


def make_job(planned: PlannedRun, scratch: Path) -> Job:
    """Fetches the weights and names the run: the last steps that can refuse the input."""
    config, inputs = planned.loaded.config, planned.inputs
    assert inputs.data
    folder = fetch_weights(config.model)
    if inputs.workload.teacher and config.teacher.model:
        fetch_weights(config.teacher.model)
    run = RunDirectory(Path(config.output)) if config.output else new_run(planned.loaded.algorithm)
    return Job(
        algorithm=planned.loaded.algorithm,
        config=config.model_copy(update={"output": str(run.path)}),
        plan=planned.plan,
        overrides=planned.overrides,
        steps=inputs.steps,
        cpus=planned.machine.cpus,
        model_folder=folder,
        adapter=inputs.adapter,
        vocab_size=inputs.vocab_size,
        end_tokens=inputs.end_tokens,
        teacher=inputs.teacher,
        data=inputs.data,
        scratch=scratch,
        run=run,
    )


def execute(job: Job, planned: PlannedRun, observe: Observer) -> None:
    """Leaves the run succeeded, or raises after marking it failed or cancelled."""
    run = job.run
    record = {
        "algorithm": job.algorithm,
        "model": job.config.model,
        "backend": job.plan.backend,
        "steps": job.steps,
        "created": now(),
        "attempts": [{"started": now(), "state": "running"}],
        "versions": installed_versions(),
    }
    with run.create(record):
        try:
            run.write_text("config.yaml", _resolved_yaml(job))
            run.write_json("plan.json", planned.as_json())
            for warning in planned.warnings:
                Events(run.events_file).warn(warning, warning)
            supervise(launch_for(job), run, observe)
            publish_adapter(run, job.steps)
        except (KeyboardInterrupt, SystemExit):  # Rich exits when its pipe is closed.
            run.finish("cancelled")
            raise
        except Exception as error:
            run.finish("failed", describe(error))
            raise RunError(f"The run failed: {describe(error)}\nLog: {run.log_file}") from None
        run.finish("succeeded")


def installed_versions() -> dict[str, str | None]:
    def find(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    own = {"flash": __version__, "python": platform.python_version()}
    return own | {package: find(package) for package in PACKAGES}


def _resolved_yaml(job: Job) -> str:
    """A config that repeats the run when given a new output."""
    values = job.config.model_dump(mode="json")
    # Written out, these would outrank a different variant given on top of this file.
    preset = VARIANTS[job.config.grpo.variant]
    values["grpo"] |= {key: None for key in preset if values["grpo"][key] == preset[key]}
    if job.adapter.init_from:
        adapter = job.adapter
        values["lora"] |= {"rank": adapter.rank, "alpha": adapter.alpha, "targets": adapter.targets}
    return dump_yaml(redact_values(values))

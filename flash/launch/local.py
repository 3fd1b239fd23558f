"""Runs a planned run on this machine."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from flash.backends.verl.raw_overrides import RawOverrides
from flash.config.load import LoadedConfig
from flash.hardware.cards import Tell, own_cards
from flash.hardware.packages import installed_versions
from flash.launch.planning import PlannedRun, choose_machine
from flash.launch.records import INPUTS_FILE, fingerprints, model_record, write_setup
from flash.launch.recovery import Recovery
from flash.models.files import fetch_weights
from flash.redact import as_at_home
from flash.runs.catalog import new_run
from flash.runs.checkpoints import copy_adapter
from flash.runs.directory import RunDirectory, now
from flash.runs.job import PROSE, Job
from flash.supervision.commands import backend_launch
from flash.supervision.standby import standing_by
from flash.supervision.supervisor import Observer


@contextmanager
def backend_standing_by(loaded: LoadedConfig, scratch: Path, tell: Tell = print) -> Iterator[None]:
    """Takes the cards. The backend then imports its libraries while this process reads the model
    and the data."""
    machine, uses_verl = choose_machine(loaded, will_train=True)
    if uses_verl and loaded.config.verl_overrides:
        loaded = RawOverrides(loaded).mirrored_config()
        machine, _ = choose_machine(loaded, will_train=True)
    backend, worker = "verl" if uses_verl else "embedded", loaded.config.worker
    needs_cards = uses_verl or (machine.gpu and loaded.config.engine.device in (None, "cuda"))
    with (
        own_cards(worker.gpus, worker.share_gpus, tell) if needs_cards else nullcontext(),
        standing_by(backend_launch(backend, loaded.algorithm, machine.gpus, machine.cpus, scratch)),
    ):
        yield


def make_job(planned: PlannedRun, scratch: Path) -> Job:
    """Fetches the weights and names the run: the last steps that can refuse the input."""
    inputs = planned.inputs
    config = inputs.pinned(planned.loaded.config)
    assert inputs.data and inputs.chat
    folder = fetch_weights(config.model, config.revision)
    if inputs.workload.teacher and config.teacher.model:
        fetch_weights(config.teacher.model, config.teacher.revision)
    run = RunDirectory(Path(config.output)) if config.output else new_run(planned.loaded.algorithm)
    # The adapter records its base model by this name.
    named = {"model": as_at_home(config.model), "output": str(run.path)}
    return Job(
        algorithm=planned.loaded.algorithm,
        config=config.model_copy(update=named),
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
        prose=inputs.chat.encode(list(PROSE)),
    )


def execute(job: Job, planned: PlannedRun, observe: Observer) -> None:
    """Leaves the run succeeded, or raises after marking it failed or cancelled."""
    run = job.run
    record = {
        "algorithm": job.algorithm,
        **model_record(job.algorithm, job.config),
        "backend": job.plan.backend,
        "steps": job.steps,
        "created": now(),
        "attempts": [{"started": now(), "state": "running", "from_step": 0}],
        "versions": installed_versions(),
    }

    def write_inputs() -> None:
        write_setup(job, planned)
        run.write_json(INPUTS_FILE, fingerprints(job))
        shutil.rmtree(run.start_adapter, ignore_errors=True)
        if job.adapter.init_from:
            copy_adapter(Path(job.adapter.init_from), run.start_adapter)

    with run.create(record, write_inputs):
        if job.adapter.init_from:
            job = replace(job, adapter=replace(job.adapter, init_from=str(run.start_adapter)))
        Recovery(job, planned, observe).run(planned.warnings)

"""Hands a run to a remote worker. Its directory stays here, and follows the worker's."""

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from flash.config.documents import dump_yaml
from flash.config.load import LoadedConfig
from flash.config.rules import secret_variables
from flash.errors import InputError, count
from flash.launch.preview import Preview
from flash.launch.records import config_values, first_record, model_record, secret_values
from flash.redact import keep_secret
from flash.remote import mirror, shipping
from flash.remote.job_spec import SECRET_CONFIG, JobSpec
from flash.remote.ray.api import RayApi
from flash.remote.ray.scheduler import RayScheduler
from flash.remote.scheduler import JobHandle, Scheduler
from flash.remote.skypilot.scheduler import SkyPilotScheduler, image_of
from flash.remote.store import Store, Unreachable, open_store
from flash.runs.catalog import new_run
from flash.runs.directory import RunDirectory
from flash.runs.jsonl import Record
from flash.units import MIB, gib

Say = Callable[[str], None]
_PLACEHOLDERS = ("run.json", "config.yaml", ".lock", ".reserve", ".fetch")


def check_worker(loaded: LoadedConfig) -> None:
    """What can be refused at once, before the model and the data are read."""
    worker = loaded.config.worker
    _secrets(loaded)
    if worker.storage:
        open_store(worker.storage)
    if worker.place == "skypilot":
        image_of(worker)
        return
    try:
        RayApi(worker.address or "").check()
    except Unreachable as error:
        raise loaded.origins.refuse("worker.address", str(error)) from None


def start(preview: Preview, say: Say) -> RunDirectory:
    """Returns once the worker has the job."""
    loaded, config = preview.loaded, preview.loaded.config
    bundle = shipping.gather(loaded)
    run = RunDirectory(Path(config.output)) if config.output else new_run(loaded.algorithm)
    # Without inputs, only the worker will learn the commits.
    model = model_record(loaded.algorithm, config) if preview.inputs else {"model": config.model}
    backend = "embedded" if config.worker.backend == "embedded" else "verl"
    steps = preview.inputs.steps if preview.inputs else config.train.steps or 0
    record = first_record(loaded.algorithm, model | {"backend": backend, "steps": steps})
    # Until the worker writes its own, these stand in.
    values = dump_yaml(_values(loaded) | {"output": str(run.path)})
    with run.create(record, lambda: run.write_text("config.yaml", values)):
        try:
            _submit(run, preview, bundle, None, 0, say)
        except BaseException:
            if not run.is_running_remotely():
                withdraw(run)
            raise
    return run


def resume(
    run: RunDirectory, preview: Preview, step: int | None, say: Say, update_code: bool = False
) -> None:
    """Its caller owns the run."""
    bundle = shipping.gather(preview.loaded, run.path)
    _submit(run, preview, bundle, step, len(run.written_record()["attempts"]), say, update_code)


def withdraw(run: RunDirectory) -> None:
    """Removes what stood in for a new run that was refused, so that its name is free again."""
    if not (run.path / "plan.json").exists():
        for name in (*_PLACEHOLDERS, run.job_handle_file.name):
            (run.path / name).unlink(missing_ok=True)
        shutil.rmtree(run.log_file.parent, ignore_errors=True)
        with suppress(OSError):
            run.path.rmdir()


def _submit(
    run: RunDirectory,
    preview: Preview,
    bundle: shipping.Bundle,
    step: int | None,
    attempts: int,
    say: Say,
    update_code: bool = False,
) -> None:
    loaded, rental, earlier = preview.loaded, preview.rental, JobHandle.read(run)
    if rental:
        rental.check_cap()
    handle = _new_handle(run, loaded, earlier)
    spec = JobSpec(
        handle.job,
        loaded.algorithm,
        _values(loaded),
        str(run.path),
        str(Path.cwd()),
        bundle.paths,
        bundle.requirements,
        attempts,
        step,
        rental.max_seconds if rental else None,
        update_code=update_code,
    )

    def fill(store: Store) -> None:
        size = f", {gib(bundle.size)}" * (bundle.size >= MIB)
        say(f"Sending {count(len(bundle.files), 'file')}{size}")
        shipping.send(bundle, store, spec.job)
        if attempts:
            mirror.push(run, store)
        spec.write(store)
        # Before the job can exist, so that no kill of this process leaves it unaccounted for.
        handle.write(run)

    scheduler: Scheduler = SkyPilotScheduler(handle, rental) if rental else RayScheduler(handle)
    try:
        scheduler.submit(spec, _secrets(loaded), fill)
    except BaseException as error:
        if not run.is_running_remotely() or _is_called_off(scheduler):
            earlier.write(run) if earlier else run.job_handle_file.unlink(missing_ok=True)
        elif isinstance(error, Unreachable):
            advice = f"The job may have started. 'flash runs cancel {run.path}' makes sure of it."
            raise Unreachable(f"{error}\n{advice}") from None
        if isinstance(error, Unreachable):
            raise InputError(str(error)) from None
        raise


def _is_called_off(scheduler: Scheduler) -> bool:
    with suppress(Unreachable):
        scheduler.stop(at_once=True)
        return True
    return False


def _new_handle(run: RunDirectory, loaded: LoadedConfig, earlier: JobHandle | None) -> JobHandle:
    worker = loaded.config.worker
    words = re.sub(r"[^a-z0-9]+", "-", run.path.name.lower())[:24].strip("-") or "run"
    name = f"{words}-{os.urandom(4).hex()}"
    storage = worker.storage and f"{worker.storage.rstrip('/')}/{name}"
    # A resume goes on in the same place, which already holds most of the run.
    before = earlier and earlier.storage
    if storage and before and before.rpartition("/")[0] == storage.rpartition("/")[0]:
        storage = before
    handle = JobHandle(
        worker.place, f"flash-{name}", worker.address, storage, worker.python, worker.wait_minutes
    )
    return replace(handle, checkpoints=run.checkpoint_steps())


def _values(loaded: LoadedConfig) -> Record:
    """Without secrets. Unset `lora` keys stay so, since lora.init_from may decide them."""
    values = config_values(loaded.config)
    given = loaded.config.lora.model_fields_set
    return values | {"lora": {key: v for key, v in values["lora"].items() if key in given}}


def _secrets(loaded: LoadedConfig) -> dict[str, str]:
    config = loaded.config
    if absent := [name for name in config.worker.secrets if name not in os.environ]:
        problem = f"worker.secrets names {absent[0]}, which is not set. Export it, or remove it."
        raise loaded.origins.refuse("worker.secrets", problem)
    names = [name for name in secret_variables(config) if name in os.environ]
    for name in names:
        keep_secret(name)
    hidden = secret_values(config)
    secrets = {name: os.environ[name] for name in names}
    return secrets | ({SECRET_CONFIG: json.dumps(hidden)} if hidden else {})

"""Trains a shipped job on the remote machine, where the config's `worker` means this one."""

import json
import os
from pathlib import Path

from flash.config.load import load_config
from flash.launch import local
from flash.launch.observer import Observer
from flash.launch.records import dotted
from flash.launch.resumption import Resumption
from flash.remote.hosting import shipped
from flash.remote.job_spec import SECRET_CONFIG, JobSpec
from flash.remote.named_paths import relocated
from flash.runs.directory import RunDirectory


def run_job(folder: Path, spec: JobSpec, observer: Observer) -> None:
    run, file = RunDirectory(shipped(folder, spec.run)), folder / "config.json"
    file.write_text(json.dumps(spec.config, indent=2))
    written = dotted(spec.config)
    whole = written | json.loads(os.environ.pop(SECRET_CONFIG, "{}"))
    values = {key: relocated(key, v, spec.shipped_paths, folder) for key, v in whole.items()}
    own = ("output", *["lora.init_from"] * run.start_adapter.is_dir())
    assignments = [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value != written[key] and key not in own
    ]
    if not run.record_file.exists():
        loaded = load_config(spec.algorithm, file, [*assignments, f"output={run.path}"])
        local.train(loaded, observer)
    elif len(run.record()["attempts"]) == spec.attempts:
        with run.own():
            local.resume(Resumption(run, spec.step, assignments, file, spec.update_code), observer)
    elif run.record()["state"] != "succeeded":
        # An earlier machine began this job, and left its config in the run.
        with run.own():
            local.resume(Resumption(run, None, assignments), observer)

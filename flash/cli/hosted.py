"""`flash train` or `flash runs resume`, as a remote worker runs it for a job."""

import json
import os
import threading
from pathlib import Path

from flash.cli.app import run_command
from flash.cli.train import resume_here, train_here
from flash.config.load import load_config
from flash.errors import FlashError, RunError
from flash.launch.records import dotted
from flash.redact import redact
from flash.remote.host import RESULT_FILE, SPEC_FILE
from flash.remote.hosting import host_folder, shipped
from flash.remote.job_spec import CANCELLED, SECRET_CONFIG, JobResult, JobSpec
from flash.remote.named_paths import relocated
from flash.runs.directory import RunDirectory


def work(folder: Path, spec: JobSpec) -> None:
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
        train_here(load_config(spec.algorithm, file, [*assignments, f"output={run.path}"]))
    elif len(run.record()["attempts"]) == spec.attempts:
        resume_here(run, spec.step, assignments, file)
    elif run.record()["state"] != "succeeded":
        # An earlier machine began this job, and left its config in the run.
        resume_here(run, None, assignments)


def report(folder: Path) -> None:
    ending = None
    try:
        work(folder, JobSpec(**json.loads((folder / SPEC_FILE).read_bytes())))
        ending = JobResult(0)
    except FlashError as error:
        kind = error.kind if isinstance(error, RunError) else "bad_config"
        ending = JobResult(error.exit_code, redact(str(error)), kind)
        raise
    except KeyboardInterrupt:
        ending = JobResult(CANCELLED)
        raise
    finally:
        if ending:
            (folder / RESULT_FILE).write_text(json.dumps(vars(ending)))


def _end_with_the_host() -> None:
    # The host holds the other end of standard input, and never writes to it.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_host, daemon=True).start()
    run_command(lambda: report(host_folder() or Path()))

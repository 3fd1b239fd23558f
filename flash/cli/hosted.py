"""`flash train` or `flash runs resume`, as a remote machine runs it for a job."""

import json
import os
import threading
from pathlib import Path

from flash.cli.app import run_command
from flash.display.observer import ConsoleObserver
from flash.errors import FlashError, RunError
from flash.launch.hosted import run_job
from flash.redact import redact
from flash.remote.host import RESULT_FILE, SPEC_FILE
from flash.remote.hosting import host_folder
from flash.remote.job_spec import CANCELLED, JobResult, JobSpec


def report(folder: Path) -> None:
    result = None
    try:
        spec = JobSpec(**json.loads((folder / SPEC_FILE).read_bytes()))
        run_job(folder, spec, ConsoleObserver())
        result = JobResult(0)
    except FlashError as error:
        kind = error.kind if isinstance(error, RunError) else "bad_config"
        result = JobResult(error.exit_code, redact(str(error)), kind)
        raise
    except KeyboardInterrupt:
        result = JobResult(CANCELLED)
        raise
    finally:
        if result:
            (folder / RESULT_FILE).write_text(json.dumps(vars(result)))


def _end_with_the_host() -> None:
    # The host holds the other end of standard input, and never writes to it.
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_host, daemon=True).start()
    run_command(lambda: report(host_folder() or Path()))

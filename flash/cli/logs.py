"""`flash runs logs`."""

import json
import time
from typing import Annotated

import typer

from flash.cli.arguments import AsJson, Run
from flash.display.output import complain, print_json, say, warn
from flash.redact import redact
from flash.remote.current import find_current_run
from flash.runs.jsonl import Follower

POLL_SECONDS = 0.2


def show_logs(
    name: Run = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")
    ] = False,
    last: Annotated[
        int | None, typer.Option("--lines", "-n", min=0, help="Only this many, from the end.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's log: its steps, warnings and retries, and what its processes printed."""
    run = find_current_run(name, warn)
    log = Follower(run.log_file)
    if last is not None:
        log.skip(but=last)
    if not follow:
        lines = _texts(log, to_the_end=True)
        if as_json:
            print_json({"path": str(run.log_file), "lines": lines})
        elif lines:
            say("\n".join(lines))
        return

    def show(to_the_end: bool = False) -> None:
        for line in _texts(log, to_the_end):
            if as_json:
                print(json.dumps({"line": redact(line)}), flush=True)
            else:
                say(line)

    if run.is_running_remotely():
        from flash.remote.monitor import JobMonitor

        show()
        JobMonitor(run).wait(complain, show)
    is_running = True
    while is_running:
        # Asked before reading, so that the owner's last words are not missed.
        is_running = run.is_owned()
        show(to_the_end=not is_running)
        time.sleep(POLL_SECONDS * is_running)


def _texts(log: Follower, to_the_end: bool) -> list[str]:
    # Of a progress bar, which redraws its line, only the last state is of use.
    lines = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in log.lines(to_the_end))
    return [line.decode(errors="replace") for line in lines]

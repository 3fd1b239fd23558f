"""SkyPilot's command line. It is a program of its own, since its pins differ from Flash's."""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flash.remote.store import Unreachable

ASKING_SECONDS = 600
# The first launch also starts the controller's machine.
LAUNCH_SECONDS = 3600
NO_CONTROLLER = "No in-progress managed jobs."
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def enabled_clouds() -> set[str]:
    workspaces = _ask("check", "--output", "json").values()
    return {c.lower() for clouds in workspaces for c, uses in clouds.items() if "compute" in uses}


def accelerators(infra: str | None) -> list[dict[str, Any]]:
    """Every kind of machine with a GPU, in the region where it is cheapest."""
    by_name = _ask("gpus", "list", "--output", "json", *([f"--infra={infra}"] if infra else []))
    return [machine for machines in by_name.values() for machine in machines]


def launch(task: Path, name: str, secrets: Mapping[str, str]) -> None:
    """--secret NAME reads the value from the environment, so it is on no command line."""
    options = ["--name", name, "--detach-run", "--yes", *(f"--secret={name}" for name in secrets)]
    _run("jobs", "launch", str(task), *options, seconds=LAUNCH_SECONDS, variables=secrets)


def job(name: str) -> dict[str, Any] | None:
    """None too once the controller has stopped itself. --refresh would rent its machine again."""
    try:
        jobs = _ask("jobs", "queue", "--all", "--verbose", "--output", "json")
    except Unreachable as error:
        if NO_CONTROLLER not in str(error):
            raise
        return None
    return next((job for job in jobs if job["job_name"] == name), None)


def cancel(name: str) -> None:
    _run("jobs", "cancel", "--name", name, "--yes")


def _ask(*words: str) -> Any:
    output = _run(*words)
    # Lines about its API server may come first.
    for start in re.finditer(r"^[\[{]", output, re.MULTILINE):
        try:
            return json.JSONDecoder().raw_decode(output, start.start())[0]
        except ValueError:
            continue
    raise Unreachable(
        f"'sky {' '.join(words)}' printed no JSON. Flash needs SkyPilot 0.14 or newer."
    )


def _run(
    *words: str, seconds: float = ASKING_SECONDS, variables: Mapping[str, str] | None = None
) -> str:
    name = " ".join(["sky", *words[: 1 if words[0] == "check" else 2]])
    try:
        done = subprocess.run(
            ["sky", *words],
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except OSError:
        raise Unreachable(
            "SkyPilot's 'sky' command is not on the PATH. Install it apart from Flash, as in "
            "uv tool install 'skypilot[aws]', and run 'sky check'."
        ) from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"'{name}' gave no answer in {seconds / 60:g} minutes.") from None
    if done.returncode:
        said = _COLOUR.sub("", done.stderr.strip() or done.stdout.strip()).splitlines()
        raise Unreachable("\n  ".join([f"'{name}' failed:", *said[-6:]]))
    return _COLOUR.sub("", done.stdout)

"""What a shell offers after Tab. Where these offer nothing, it completes paths by itself."""

from pathlib import Path

from flash.config import RUNS_FOLDER
from flash.config.algorithms import ALGORITHMS


def algorithms() -> list[str]:
    return list(ALGORITHMS)


def runs(incomplete: str) -> list[str]:
    """Names in ./runs, and after RUN/ its checkpoints."""
    name, slash, _ = incomplete.rpartition("/")
    if not slash:
        return sorted(path.parent.name for path in RUNS_FOLDER.glob("*/run.json"))
    run = Path(name) if Path(name).is_dir() else RUNS_FOLDER / name
    return sorted(f"{name}/{p.name}" for p in run.glob("checkpoints/step-*") if not p.suffix)


def keys(incomplete: str) -> list[str]:
    if not incomplete:
        return []
    from flash.config.schema import KEYS

    found = [f"{key}=" for key in KEYS if key.startswith(incomplete)]
    # After an only match, a shell would add a space where the value belongs.
    return found if len(found) != 1 else [*found, f"{found[0]}VALUE"]


def runs_and_keys(incomplete: str) -> list[str]:
    return runs(incomplete) + keys(incomplete)

"""What a Flash process knows when it trains on a remote worker, for a run that lives elsewhere."""

import os
from pathlib import Path

from flash.redact import SHIPPED_ROOT


def host_folder() -> Path | None:
    """The folder that the worker gave this process to work in. None on the user's own machine."""
    return Path(os.environ[SHIPPED_ROOT]).parent if SHIPPED_ROOT in os.environ else None


def shipped(folder: Path, path: str | Path = "/") -> Path:
    """Where a path of the user's machine is on the worker. The files keep their relative places."""
    return folder / "files" / str(path).lstrip("/")

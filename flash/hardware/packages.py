"""The versions of the libraries that a run depends on."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from flash import __version__

PACKAGES = ("torch", "transformers", "peft", "verl", "vllm", "ray")


def installed_versions() -> dict[str, str | None]:
    found = {"flash": __version__, "python": platform.python_version()} | dict.fromkeys(PACKAGES)
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found

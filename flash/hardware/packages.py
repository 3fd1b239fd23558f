"""The versions of the libraries that a run depends on."""

import platform
from importlib.metadata import PackageNotFoundError, version

from flash import __version__

PACKAGES = ("torch", "transformers", "peft", "verl", "vllm", "ray")


def installed_versions() -> dict[str, str | None]:
    def find(package: str) -> str | None:
        try:
            return version(package)
        except PackageNotFoundError:
            return None

    own = {"flash": __version__, "python": platform.python_version()}
    return own | {package: find(package) for package in PACKAGES}

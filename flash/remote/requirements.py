"""Installs an environment's requirements for one job, and leaves the worker's own Python alone."""

import site
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

from flash.hardware.packages import PACKAGES, installed_versions


def layered_python(folder: Path) -> Path:
    """A virtual environment over this one. pip counts what that has as installed."""
    venv.create(folder, symlinks=True, with_pip=find_spec("pip") is None)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    below = [path for path in sys.path if path in (*site.getsitepackages(), site.USER_SITE)]
    lines = (f"import site; site.addsitedir({path!r})\n" for path in below)
    (packages / "below.pth").write_text("".join(lines))
    return folder / "bin" / "python"


def install_command(python: Path, requirements: Path) -> list[str]:
    """It fails, and says why, rather than replace a part of the training stack."""
    versions, pins = installed_versions(), python.parents[1] / "pins.txt"
    pins.write_text("".join(f"{name}=={versions[name]}\n" for name in PACKAGES if versions[name]))
    options = ["--disable-pip-version-check", "--no-input", "--constraint", str(pins)]
    return [str(python), "-m", "pip", "install", *options, "--requirement", str(requirements)]

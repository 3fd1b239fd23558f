"""Builds both channels from one source, and decides what to publish. See docs/releasing.md.

python scripts/release.py build [--tag v1.2.3] [--image REPOSITORY] [--out dist]
python scripts/release.py is-new flash-posttrain-dev

Each prints name=value lines, for a workflow's outputs.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from email import message_from_bytes
from pathlib import Path

from packaging.version import InvalidVersion, Version

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from flash import __version__  # noqa: E402
from flash.channel import IMAGE_REPOSITORY, image_tag  # noqa: E402

NAMES = {"stable": "flash-posttrain", "dev": "flash-posttrain-dev"}
SOURCE = ("pyproject.toml", "README.md", "LICENSE*", "flash", "requirements")
PIP = [sys.executable, "-m", "pip"]
STAMPED = "flash/channel.py"


class Mismatch(Exception):
    pass


def build(out: Path, tag: str | None, image: str) -> dict[str, str]:
    """Leaves a wheel and an sdist in out/stable and in out/dev, or nothing."""
    if str(Version(__version__)) != __version__:
        raise Mismatch(f"Write the version {__version__} as {Version(__version__)}.")
    if tag is not None and tag != f"v{__version__}":
        raise Mismatch(f"The tag is {tag}, but flash/__init__.py has the version {__version__}.")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*(:\d+)?(/[a-z0-9._-]+)*", image):
        raise Mismatch(f"'{image}' is not an image's repository. Use lower case, and no tag.")
    with tempfile.TemporaryDirectory() as scratch:
        wheels = {channel: _build_one(channel, image, Path(scratch, channel)) for channel in NAMES}
        check_wheels(wheels)
        for channel, wheel in wheels.items():
            shutil.rmtree(out / channel, ignore_errors=True)
            shutil.copytree(wheel.parent, out / channel)
    images = {f"{channel}-image": f"{image}:{image_tag(channel, __version__)}" for channel in NAMES}
    return {"version": __version__} | images


def check_wheels(wheels: dict[str, Path]) -> None:
    """They may differ in their name and their channel, and in nothing else."""
    contents = []
    for channel, wheel in wheels.items():
        with zipfile.ZipFile(wheel) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        (metadata,) = (message_from_bytes(v) for k, v in files.items() if k.endswith("/METADATA"))
        found, wanted = (metadata["Name"], metadata["Version"]), (NAMES[channel], __version__)
        if found != wanted:
            raise Mismatch(f"{wheel.name} is {' '.join(found)}, and should be {' '.join(wanted)}.")
        stamp = f'CHANNEL = "{channel}"'.encode()
        if stamp not in files[STAMPED]:
            raise Mismatch(f"{wheel.name} does not name the {channel} channel.")
        files[STAMPED] = files[STAMPED].replace(stamp, b"")
        code = {name: data for name, data in files.items() if ".dist-info/" not in name}
        contents.append(
            code | {"its dependencies": str(metadata.get_all("Requires-Dist")).encode()}
        )
    if differing := sorted({name for name, _ in contents[0].items() ^ contents[1].items()}):
        raise Mismatch(f"The two channels differ in {', '.join(differing)}.")


def is_new(name: str) -> bool:
    """Asks the index that pip uses."""
    command = [*PIP, "index", "versions", name, "--pre"]
    options = ["--ignore-requires-python", "--no-cache-dir", "--disable-pip-version-check"]
    asked = subprocess.run([*command, *options], capture_output=True, text=True)
    if listed := re.search(r"^Available versions: (.+)$", asked.stdout, re.MULTILINE):
        return Version(__version__) not in map(Version, listed[1].split(", "))
    # pip says the same of an index that is down, but only after trying again.
    if "No matching distribution" in asked.stderr and "Retrying" not in asked.stderr:
        return True
    raise Mismatch(f"The index gave no answer about {name}:\n{asked.stderr.strip()}")


def _build_one(channel: str, image: str, folder: Path) -> Path:
    folder.mkdir()
    for path in (path for pattern in SOURCE for path in ROOT.glob(pattern)):
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, folder)
    _set(folder / "pyproject.toml", "name", NAMES["stable"], NAMES[channel])
    _set(folder / STAMPED, "CHANNEL", "stable", channel)
    _set(folder / STAMPED, "IMAGE_REPOSITORY", IMAGE_REPOSITORY, image)
    command = [sys.executable, "-m", "hatchling", "build"]
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def _set(file: Path, name: str, old: str, new: str) -> None:
    line = f'^{name} = "{re.escape(old)}"$'
    text, found = re.subn(line, f'{name} = "{new}"', file.read_text(), flags=re.MULTILINE)
    if found != 1:
        raise Mismatch(f'{file.name} should have one line {name} = "{old}", and has {found}.')
    file.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    building = commands.add_parser("build")
    building.add_argument("--tag", help="Has to name the source's version.")
    building.add_argument("--image", help="Where the worker image is published, without a tag.")
    building.add_argument("--out", type=Path, default=ROOT / "dist")
    commands.add_parser("is-new").add_argument("name", choices=NAMES.values())
    options = parser.parse_args()
    try:
        if options.command == "build":
            outputs = build(options.out, options.tag or None, options.image or IMAGE_REPOSITORY)
        else:
            outputs = {"is-new": json.dumps(is_new(options.name))}
    except (Mismatch, InvalidVersion) as error:
        sys.exit(str(error))
    for name, value in outputs.items():
        print(f"{name}={value}")


if __name__ == "__main__":
    main()

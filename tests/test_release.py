"""Both channels, built by the script that the release workflow runs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from flash import __version__

pytestmark = pytest.mark.timeout(600)
# By its path, since verl installs a package called scripts.
spec = spec_from_file_location("release", Path(__file__).parents[1] / "scripts" / "release.py")
spec.loader.exec_module(release := module_from_spec(spec))
SCRIPT = [sys.executable, release.__file__]
IMAGE = "registry.example/flash-worker"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    outputs = run(*SCRIPT, "build", f"--tag=v{__version__}", f"--image={IMAGE}", f"--out={out}")
    wheels = {channel: next((out / channel).glob("*.whl")) for channel in release.NAMES}
    return wheels, dict(line.split("=") for line in outputs.splitlines())


@pytest.fixture(scope="module")
def pip():
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    # An environment that uv made has none, so this takes the copy that comes with Python.
    (wheel,) = Path(find_spec("ensurepip").origin).parent.glob("_bundled/pip-*.whl")
    return [sys.executable, f"{wheel}/pip"]


def git_url(folder):
    """A repository that holds the files in this checkout, as they are now."""
    for path in (path for name in release.SOURCE for path in release.ROOT.glob(name)):
        copy = partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"))
        (copy if path.is_dir() else shutil.copy)(path, folder / path.name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the source"]):
        run(*git, *words)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", ["stable", "dev", "git"])
def test_an_installed_copy_trains_outside_the_checkout(
    built, pip, project, tmp_path_factory, source
):
    wheels, outputs = built
    home = tmp_path_factory.mktemp("venv")
    python, flash = home / "bin" / "python", home / "bin" / "flash"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    # The dependencies, without the link to the checkout that a .pth file among them holds.
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for file in Path(sysconfig.get_path("purelib")).glob("tests_startup.*"):
        shutil.copy(file, site)
    package = wheels.get(source) or git_url(tmp_path_factory.mktemp("repository"))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, *pip[1:], "install", *options, "--no-compile", package, env=variables)

    channel = "dev" if source == "dev" else "stable"
    assert run(flash, "--version", env=variables) == f"flash {__version__} ({channel})\n"
    ask = "from flash import channel; print(channel.__file__, channel.default_image())"
    file, image = run(python, "-c", ask, env=variables).split()
    assert Path(file).is_relative_to(home)
    assert image == outputs.get(f"{source}-image", f"flash-worker:{__version__}")
    run(flash, "init", "template", env=variables)
    run(flash, "train", "sft", "output=run", "train.steps=1", "data.eval=null", env=variables)
    assert (project / "run" / "adapter" / "adapter_model.safetensors").is_file()


def test_each_channel_has_its_own_name_and_image(built):
    wheels, outputs = built
    names = [wheel.name.split("-")[:2] for wheel in wheels.values()]
    assert names == [["flash_posttrain", __version__], ["flash_posttrain_dev", __version__]]
    assert outputs["stable-image"] == f"{IMAGE}:{__version__}"
    assert outputs["dev-image"] == f"{IMAGE}:dev-{__version__}"


def test_a_tag_of_another_version_fails_the_build(tmp_path):
    done = subprocess.run(
        [*SCRIPT, "build", "--tag=v99.0", f"--out={tmp_path}"], capture_output=True
    )
    assert done.returncode == 1 and b"The tag is v99.0" in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("flash/errors.py", "exit_code = 1", "exit_code = 3", "differ in flash/errors.py"),
        ("METADATA", f"Version: {__version__}", "Version: 99.0", "is flash-posttrain-dev 99.0"),
        ("METADATA", "Requires-Dist: torch", "Requires-Dist: other", "its dependencies"),
        ("flash/channel.py", 'CHANNEL = "dev"', 'CHANNEL = "stable"', "does not name the dev"),
    ],
)
def test_channels_that_differ_fail_the_build(built, tmp_path, name, old, new, message):
    wheels, changed = built[0], tmp_path / "changed.whl"
    with zipfile.ZipFile(wheels["dev"]) as source, zipfile.ZipFile(changed, "w") as target:
        for entry in source.namelist():
            data = source.read(entry)
            edited = data.replace(old.encode(), new.encode())
            target.writestr(entry, edited if entry.endswith(name) else data)
    with pytest.raises(release.Mismatch, match=message):
        release.check_wheels(wheels | {"dev": changed})


def test_only_a_version_that_the_index_lacks_is_new(built, pip, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(release, "PIP", pip)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{index.server_port}")
        monkeypatch.setenv("PIP_RETRIES", "1")
        name = release.NAMES["dev"]
        assert release.is_new(name)
        (tmp_path / name).mkdir()
        (tmp_path / name / "flash_posttrain_dev-0.0.1-py3-none-any.whl").touch()
        assert release.is_new(name)
        shutil.copy(built[0]["dev"], tmp_path / name)
        assert not release.is_new(name)
        index.shutdown()
    with pytest.raises(release.Mismatch, match="gave no answer"):
        release.is_new(name)

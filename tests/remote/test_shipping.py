"""What goes to a worker, and what is refused before anything does."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from flash.config.load import load_config
from flash.errors import InputError
from flash.launch import dispatch, hosted
from flash.launch.records import config_values
from flash.redact import SHIPPED_ROOT
from flash.remote import shipping
from flash.remote.hosting import shipped
from flash.remote.job_spec import SECRET_CONFIG, JobSpec
from flash.remote.named_paths import named_paths
from flash.remote.store import open_store
from tests import tiny

RAY = "worker.address=http://127.0.0.1:1"


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def gather(*words, algorithm="grpo"):
    return shipping.gather(load_config(algorithm, None, [RAY, *words]))


def names(bundle, root):
    return {str(path.relative_to(root)) for path in bundle.files if path.is_relative_to(root)}


def test_the_environments_folder_goes_without_what_is_private_or_large(project, tiny_model):
    write(project, "tools/é server.sh", "requirements.txt", "notes.log", ".env", ".git/config")
    write(project, "env/pyvenv.cfg", "runs/old/run.json", "other/model.safetensors")
    (project / "tools" / "loop").symlink_to(project)
    (project / "tools" / "é server.sh").chmod(0o755)
    bundle = gather("worker.exclude=*.log")
    assert names(bundle, project) == {
        *("environment.py", "tools/é server.sh", "requirements.txt", "train.jsonl", "test.jsonl")
    }
    assert bundle.requirements == str(project / "requirements.txt")
    assert "model.safetensors" in names(bundle, tiny_model)

    store, there = open_store(str(project / ".store")), project / ".there"
    there.mkdir()
    shipping.send(bundle, store, "job")
    shipping.receive(store, "job", there)
    assert all(shipped(there, file).read_bytes() == file.read_bytes() for file in bundle.files)
    assert os.access(shipped(there, project / "tools" / "é server.sh"), os.X_OK)


def test_data_takes_along_only_the_images_that_its_rows_name(project):
    write(project, "data/pictures/a.PNG", "album/b.jpg", "data/pictures/unused.png")
    nested = [{"role": "user", "content": [{"type": "image", "image": "../album/b.jpg"}]}]
    rows = [{"image": "pictures/a.PNG"}, {"messages": nested}, {"prompt": "x" * 5000 + ".png"}]
    tiny.write_rows(project / "data" / "part-1.jsonl", rows)
    bundle = gather(
        "data.train=data/*.jsonl", "data.eval=null", "environment=null", algorithm="sft"
    )
    assert names(bundle, project) == {"data/part-1.jsonl", "data/pictures/a.PNG", "album/b.jpg"}


def test_an_image_named_by_its_whole_path_is_refused(project):
    write(project, "pictures/a.png")
    tiny.write_rows(project / "train.jsonl", [{"image": str(project / "pictures" / "a.png")}])
    with pytest.raises(InputError, match=r"train\.jsonl:1: names the image .* relative to"):
        gather()
    assert "pictures/a.png" not in names(gather("worker.mounts=pictures"), project)


def test_the_config_on_the_worker_names_the_copies_and_is_written_down_as_it_was(
    project, tmp_path_factory, monkeypatch
):
    write(elsewhere := tmp_path_factory.mktemp("é b"), "tools.py", "server.py", "words.txt")
    (elsewhere / "shape.json").write_text("{}")
    parts = {
        "letters": {"use": "environment.py:reward", "weight": 2},
        "json_schema": {"schema": str(elsewhere / "shape.json")},
    }
    command = shlex.join([sys.executable, str(elsewhere / "server.py"), "--quiet"])
    tools = {"functions": [f"{elsewhere}/tools.py:add"], "mcp": [command, "http://127.0.0.1:1/mcp"]}
    words = [RAY, f"environment={json.dumps(parts)}", f"tools={json.dumps(tools)}"]
    loaded, there = load_config("grpo", None, words), tmp_path_factory.mktemp("there")
    bundle, store = shipping.gather(loaded), open_store(str(there / "store"))
    assert names(bundle, elsewhere) == {"tools.py", "server.py", "words.txt", "shape.json"}
    shipping.send(bundle, store, "job")
    shipping.receive(store, "job", there)

    seen = []
    monkeypatch.setattr(hosted.local, "train", lambda loaded, _: seen.append(loaded))
    run = str(project / "run")
    spec = JobSpec("job", "grpo", dispatch._values(loaded), run, "/", bundle.paths)
    hosted.run_job(there, spec, None)
    theirs = seen[0].config
    expected = [(key, str(shipped(there, path))) for key, path in named_paths(loaded.config)]
    assert named_paths(theirs) == expected and len(expected) == 7
    assert shlex.split(theirs.tools.mcp[0])[::2] == [sys.executable, "--quiet"]
    monkeypatch.setenv(SHIPPED_ROOT, str(shipped(there)))
    assert config_values(theirs) == config_values(loaded.config) | {"output": run}


def test_what_the_cluster_has_is_not_sent_and_need_not_be_here(project, flash):
    words = ("worker.mounts=/mnt/absent", "model=/mnt/absent/model")
    assert "/mnt/absent/model" not in gather(*words).paths
    assert "only on the cluster" in flash("plan", "grpo", RAY, *words).err
    assert "does not exist" in flash("plan", "grpo", *words).err


def test_a_folder_that_is_too_large_is_named(project, monkeypatch):
    monkeypatch.setattr(shipping, "LARGEST_ENVIRONMENT", 1000)
    (project / "dump.bin").write_bytes(bytes(2000))
    with pytest.raises(InputError, match=r"dump\.bin.*worker\.exclude"):
        gather()
    assert (
        Path("dump.bin").absolute()
        in gather("worker.exclude=*.bin", "worker.include=dump.bin").files
    )


def test_a_secret_in_the_config_travels_apart_from_it(project, monkeypatch):
    monkeypatch.setenv("FLASH_SECRET_VARIABLES", "")
    monkeypatch.setenv("TEACHER_PASS", "made-up-0451")
    url = "https://me:made-up-password@teacher.invalid/v1"
    words = [RAY, "teacher.model=big", f"teacher.url={url}", "teacher.api_key_env=TEACHER_PASS"]
    loaded = load_config("opd", None, words)
    assert "made-up" not in json.dumps(dispatch._values(loaded))
    assert dispatch._secrets(loaded) == {
        "TEACHER_PASS": "made-up-0451",
        SECRET_CONFIG: json.dumps({"teacher.url": url}),
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["worker.kind=ray"], "URL of the cluster's dashboard"),
        (["worker.address=ray://head:10001"], "URL of the cluster's dashboard"),
        (["worker.address=http://me:made-up@head"], "RAY_AUTH_TOKEN"),
        (["worker.kind=skypilot"], "Set worker.storage"),
        (["worker.storage=s3://key:made-up@bucket"], "name that in worker.secrets"),
        ([RAY, "worker.nodes=2"], "Set worker.shared_folder"),
        ([RAY, "worker.shared_folder=shared"], "write its whole path"),
        (["worker.nodes=2"], "takes a Ray cluster"),
        (["worker.nodes=2", "worker.backend=embedded"], "several nodes need verl"),
        (["worker.secrets=A=made-up"], "never their values"),
        (["worker.env.HF_TOKEN=made-up"], "HF_TOKEN looks secret"),
    ],
)
def test_a_worker_section_that_cannot_work_is_refused(project, flash, words, message):
    result = flash("train", "grpo", *words)
    assert result.code == 2 and message in result.err and "made-up" not in result.err

"""A run that commit a798868 stored still opens, resumes and exports."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flash.runs.directory import RunDirectory

STORED = Path(__file__).parent / "fixtures" / "a798868" / "run"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def run(project, tiny_model):
    folder = shutil.copytree(STORED, project / "runs" / "run")
    (project / "model").symlink_to(tiny_model)
    # Checkpoints stay as they are, since their files have checksums.
    for path in [*folder.glob("*.json*"), folder / "config.yaml"]:
        path.write_bytes(path.read_bytes().replace(b"/project/", f"{project}/".encode()))
    return RunDirectory(folder)


def test_it_opens(run, flash):
    [listed] = flash("runs", "list", "--json").json
    assert (listed["state"], listed["step"], listed["checkpoints"]) == ("succeeded", 4, [2, 4])
    assert "0.211 before, 0.281 after" in flash("runs", "show", "run").out
    samples = flash("runs", "samples", "run", "--step", 1, "--json").json
    assert samples and {sample["step"] for sample in samples} == {1}
    assert "Say hihi 22" in {sample["prompt"] for sample in samples}
    report = Path(flash("runs", "report", "run", "--json").json["path"])
    assert "Say hihi 22" in report.read_text()


@pytest.mark.usefixtures("backend_here")
def test_it_resumes_to_the_weights_that_its_release_reached(run, flash):
    shutil.rmtree(run.checkpoint(4))
    result = flash("runs", "resume", "run", "train.steps=6")
    assert result.code == 0 and "from step 2" in result.out, result.err
    assert [line["step"] for line in run.metrics() if "loss" in line] == [1, 2, 3, 4, 5, 6]
    assert run.record()["state"] == "succeeded" and run.code_versions() == [1]
    # Steps 3 and 4 were done again, from the stored optimizer state.
    stored = load_file(STORED / "adapter" / WEIGHTS)
    torch.testing.assert_close(load_file(run.checkpoint(4) / WEIGHTS), stored, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("backend_here")
def test_its_first_resume_copies_the_code_and_marks_an_edit(run, flash, project):
    reward, words = project / "environment.py", ("runs", "resume", "run")
    reward.write_text(edited := reward.read_text().replace("/ 8", "/ 8 + 100"))
    assert "The reward has changed" in flash(*words, "train.steps=5").err
    assert flash("runs", "show", "run", "--json").json["code_changes"] == [4]
    assert (run.code(2) / "environment.py").read_text() == edited and run.record()["format"] == 1


def test_it_exports(run, flash):
    result = flash("export", "run", "--to", "out", "--json").json
    assert result["step"] == 4 and result["check"]["adapter_effect"] > 0
    stored = load_file(STORED / "adapter" / WEIGHTS)
    torch.testing.assert_close(load_file(Path("out") / WEIGHTS), stored, atol=0, rtol=0)
    assert "0.281" in Path("out/README.md").read_text()


@pytest.mark.usefixtures("backend_here")
def test_paths_that_its_release_redacted_are_put_back(run, project, flash, secret):
    (project / "postgres").mkdir()
    for name in ("train.jsonl", "environment.py"):
        (project / name).rename(project / "postgres" / name)
        for path in (run.config_file, run.path / "inputs.json"):
            path.write_text(path.read_text().replace(f"/{name}", f"/[redacted]/{name}"))
    assert "Give it again" in flash("runs", "resume", "run", "train.steps=5").err
    secret("POSTGRES_PASSWORD", "postgres")
    result = flash("runs", "resume", "run", "train.steps=5")
    assert result.code == 0, result.err
    assert "[redacted]" not in run.config_file.read_text()

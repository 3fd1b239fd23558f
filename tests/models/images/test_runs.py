"""Whole runs with images."""

import json
import sys

import pytest

from flash.cli.init import project_files
from flash.runs.directory import RunDirectory
from tests import tiny
from tests.backends.test_verl_child import run_on_cpu, steps_of, verl_job

PIXELS_REWARD = """
def reward(completion, images):
    letters = sum(character.isascii() and character.isalpha() for character in completion)
    return {"score": letters / 8, "width": sum(image.width for image in images)}
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="verl runs on Linux")


def test_grpo_shows_the_reward_the_images_and_will_not_resume_on_others(
    flash, backend_here, vision_model, image_rows, project
):
    (project / "environment.py").write_text(PIXELS_REWARD)

    trained = flash("train", "grpo", f"model={vision_model('qwen3_vl')}", "output=run")

    assert trained.code == 0, trained.err
    lines = RunDirectory(project / "run").samples_file.read_text().splitlines()
    seen = {(s.get("images"), s["parts"]["width"]) for s in map(json.loads, lines)}
    assert seen == {(1, 16), (2, 56), (None, 0)}
    assert flash("runs", "resume", "run", "train.steps=3").code == 0
    (project / "1.png").write_bytes(tiny.picture(9))
    refused = flash("runs", "resume", "run", "train.steps=4")
    assert refused.code == 2 and "has changed since the run started" in refused.err


def test_the_template_is_a_project_that_checks(flash, vision_model, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for name, content in project_files("images").items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    monkeypatch.chdir(tmp_path)

    checked = flash("check", "grpo", f"model={vision_model()}", "--episodes", "0")

    assert checked.code == 0 and "warning" not in checked.err, checked.err
    assert "<image> x 4" in checked.out


@on_linux
def test_verls_worker_trains_the_merged_weights_that_then_sample_with_images(
    make_job, vision_model, image_rows
):
    job = verl_job(make_job, "grpo", 1, f"model={vision_model()}", "data.eval=null")

    run_on_cpu(job)

    assert all(line["grad_norm"] > 0 and line["rollout_kl"] < 0.002 for line in steps_of(job))

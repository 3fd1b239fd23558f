"""A run keeps its own reward through edits, resumes and moves."""

import json
import shutil
from pathlib import Path

import pytest

import flash as api
from flash.algorithms.grpo import Grpo
from flash.launch.relocation import Relocation, stored_draft
from flash.launch.snapshots import stored_snapshot
from flash.runs.directory import RunDirectory
from tests.launch.test_resume import during, edit, train  # noqa: F401

pytestmark = pytest.mark.usefixtures("backend_here")
REWARD = """
import os
import helper

def reward(completion):
    if os.path.exists("crash"):
        os.remove("crash")
        os._exit(1)
    open("scored", "w").close()
    return {"score": helper.BONUS + sum(map(str.isalpha, completion)), "bonus": helper.BONUS}
"""


@pytest.fixture
def grpo(project, train):  # noqa: F811
    (project / "environment.py").write_text(REWARD)
    (project / "helper.py").write_text("BONUS = 0")
    return lambda *words: train("a", "engine.agent_loop_workers=1", *words, algorithm="grpo")


def bonuses(run):
    return [line["reward/bonus"] for line in run.metrics() if "loss" in line]


def test_edits_count_only_when_asked_for_and_the_step_is_marked(project, grpo, flash, during):  # noqa: F811
    def edit_and_crash():
        edit(project / "helper.py", "0", "-100")
        (project / "crash").touch()

    during(2, edit_and_crash, Grpo)
    run = grpo("train.eval_every=1")
    assert "helper.py. Flash goes on with the run's copy" in flash("runs", "show").out
    assert stored_snapshot(run).copy_of(project / "helper.py").read_text() == "BONUS = 0"

    kept = flash("runs", "resume", "train.steps=3")
    assert "helper.py" in kept.err and "--update-code" in kept.err
    assert not any("code_version" in line for line in run.metrics())

    # Every score is now far below the best so far, which must not end the run or be its result.
    taken = flash("runs", "resume", "train.steps=5", "train.early_stop_patience=2", "--update-code")

    assert "results after step 3 are not comparable" in taken.err, taken.err
    assert bonuses(run) == [0, 0, 0, -100, -100] and run.record()["adapter_step"] >= 3
    later = [(line["step"], line.get("code_version")) for line in run.metrics()[5:]]
    assert later == [(3, None), (3, None), (3, 2), (4, 2), (4, 2), (5, 2), (5, 2)]
    assert "changed after step 3" in taken.out and "reward, since step 3: -9" in taken.out
    assert flash("runs", "show", "--json").json["code_changes"] == [3]
    again = api.Run(run.path).samples(3, "eval")
    assert [sample["parts"]["bonus"] for sample in again] == [-100] * 16
    assert stored_snapshot(run).changed() == []

    edit(project / "helper.py", "-100", "7")
    words = ("train.steps=6", "train.early_stop_patience=null")
    assert flash("runs", "resume", *words, "environment=environment.py").code == 0
    api.Run(run.path).resume({"train.steps": 7}, update_code=True, quiet=True)
    assert bonuses(run)[5:] == [7, 7] and run.code_versions() == [1, 2, 3]


def test_a_copied_or_moved_project_uses_only_its_own_files(
    project, grpo, flash, tiny_model, tmp_path_factory, monkeypatch
):
    (project / "model").symlink_to(tiny_model)
    grpo("model=model", "train.steps=1")
    (project / "scored").unlink()
    copy = shutil.copytree(project, tmp_path_factory.mktemp("new") / "a copy", symlinks=True)
    edit(project / "helper.py", "0", "100")
    edit(copy / "helper.py", "0", "5")
    run = RunDirectory(copy / "runs" / "a")

    (copy / "test.jsonl").rename(copy / "hidden")
    assert f"{copy}/test.jsonl, which does not exist" in flash("runs", "resume", run.path).err
    (copy / "hidden").rename(copy / "test.jsonl")
    assert flash("runs", "resume", run.path, "train.steps=2").code == 0
    assert (copy / "scored").exists() and not (project / "scored").exists()
    assert f"{project}/" not in run.config_file.read_text()

    monkeypatch.chdir(moved := copy.rename(tmp_path_factory.mktemp("moved") / "b"))
    assert flash("runs", "resume", "train.steps=3", "--update-code").code == 0
    for name in ("environment.py", "helper.py"):
        (moved / name).unlink()
    assert "environment.py (gone)" in flash("runs", "resume", "train.steps=4").err
    assert bonuses(RunDirectory(moved / "runs" / "a")) == [0, 0, 5, 5]


def test_edited_code_keeps_the_runs_folder_wherever_the_command_is_given(
    project, grpo, flash, monkeypatch
):
    (project / "helper.py").write_text("BONUS = int(open('bonus.txt').read())")
    (project / "bonus.txt").write_text("1")
    run = grpo("train.steps=1", "data.eval=null")
    (project / "bonus.txt").write_text("2")
    (elsewhere := project / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)

    assert flash("runs", "rescore", run.path, "--json").json["after"]["parts"] == {"bonus": 2}
    assert flash("runs", "resume", run.path, "train.steps=2", "--update-code").code == 0
    assert bonuses(run) == [1, 2] and not list(elsewhere.iterdir())

    (elsewhere / "other.py").write_text("def reward(completion): return int(open('n').read())")
    (elsewhere / "n").write_text("9")
    other = flash("runs", "rescore", run.path, "environment=other.py", "--json")
    assert other.json["after"]["mean"] == 9


def test_a_resume_needs_no_file_that_its_algorithm_ignores(project, train, flash):  # noqa: F811
    (project / "tools.py").touch()
    train("a", "train.steps=1", "tools.functions=tools.py")
    for name in ("environment.py", "tools.py"):
        (project / name).unlink()
    resumed = flash("runs", "resume", "train.steps=2", "--json").json
    assert (resumed["step"], resumed["code_changes"]) == (2, [])
    assert "environment.py, which does not exist" in flash("train", "sft").err


@pytest.mark.parametrize(
    "run_now, project_now",
    [("deep/er/runs/a", "deep/er"), ("old/runs/b", "old"), ("old/archive/x/a", "old")],
)
def test_only_paths_in_a_folder_that_moved_with_the_run_follow_it(tmp_path, run_now, project_now):
    def config(folder):
        return {
            "model": f"{tmp_path}/models/m",
            "environment": {"x": {"use": f"{folder}/r.py:f", "kwargs": {"use": "/as/it/is"}}},
            "data": {"train": f"{folder}/data/*.jsonl", "eval": "org/name"},
            "lora": {"init_from": f"{folder}/runs/first/adapter"},
            "tools": {"mcp": [f"{folder}/a b.py", f"node {folder}/s.js --db {folder}/x.db"]},
        }

    run, new = RunDirectory(tmp_path / run_now), tmp_path / project_now
    run.path.mkdir(parents=True)
    (new / "r.py").touch()
    stored = config(tmp_path / "old") | {"output": f"{tmp_path}/old/runs/a"}
    run.config_file.write_text(json.dumps(stored))
    assert stored_draft(run).given | {"output": None} == config(new) | {"output": None}
    assert Relocation(run, stored).folder(f"{tmp_path}/old") == new
    assert Relocation(run, stored).folder("/") == Path("/")

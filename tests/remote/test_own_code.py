"""A remote run keeps its own code, which travels with its directory."""

import os

import pytest

from flash.config.load import load_config
from flash.display.observer import ConsoleObserver
from flash.launch import dispatch, hosted
from flash.launch.resumption import Resumption
from flash.launch.snapshots import staged
from flash.redact import SHIPPED_ROOT
from flash.remote import mirror, shipping
from flash.remote.hosting import shipped
from flash.remote.job_spec import JobSpec
from flash.remote.store import open_store
from flash.runs.directory import RunDirectory
from tests.snapshot.test_snapshot import write

REWARD = """
import sys
from pathlib import Path

def reward(completion):
    sys.path.append(str(Path(__file__).parents[1] / "lib"))
    from bonus import BONUS
    return {"score": sum(map(str.isalpha, completion)), "bonus": BONUS}
"""


@pytest.mark.usefixtures("backend_here")
def test_each_worker_runs_the_copy_until_it_is_asked_not_to(project, tmp_path_factory, monkeypatch):
    run = RunDirectory(project / "runs" / "a")

    def job(loaded, attempts=0, update_code=False):
        """What the two sides do, less the scheduler between them."""
        there = tmp_path_factory.mktemp("worker")
        store, theirs = open_store(str(there / "store")), RunDirectory(shipped(there, run.path))
        bundle = shipping.gather(staged(loaded, there / "scratch"), run.path)
        values = dispatch._values(loaded)
        spec = JobSpec("job", "grpo", values, str(run.path), "", bundle.paths, None, attempts)
        shipping.send(bundle, store, "job")
        mirror.push(run, store)
        shipping.receive(store, "job", there)
        mirror.pull(store, theirs, lambda _: True)
        with monkeypatch.context() as worker:
            worker.setenv(SHIPPED_ROOT, str(shipped(there)))
            worker.chdir(shipped(there, os.getcwd()))  # noqa: PTH109
            spec = JobSpec(**vars(spec) | {"update_code": update_code})
            hosted.run_job(there, spec, ConsoleObserver())
        mirror.push(theirs, store)
        mirror.pull(store, run, lambda _: True)

    def resume(steps, update_code=False):
        resumption = Resumption(run, None, [f"train.steps={steps}"], update_code=update_code)
        job(resumption.loaded, steps - 1, update_code)
        return "".join(resumption.edit_warnings())

    write(project, {"code/grade.py": REWARD, "lib/bonus.py": "BONUS = 1"})
    words = ["environment=code/grade.py", "train.steps=1", "engine.agent_loop_workers=1"]
    job(load_config("grpo", None, words))
    write(project, {"lib/bonus.py": "BONUS = 2"})
    (project / "code" / "grade.py").unlink()
    assert "../lib/bonus.py, grade.py (gone)" in resume(2)

    write(project, {"code/grade.py": REWARD})
    run = RunDirectory((moved := project.rename(project.with_name("moved"))) / "runs" / "a")
    monkeypatch.chdir(moved)
    assert "../lib/bonus.py." in resume(3)
    assert not resume(4, update_code=True)
    steps = [line for line in run.metrics() if "loss" in line]
    assert [line["reward/bonus"] for line in steps] == [1, 1, 1, 2]
    assert [line.get("code_version") for line in steps] == [None, None, None, 2]

"""A full disk, and a checkpoint that goes while it is read, get a message."""

import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from flash.launch import trained

pytestmark = pytest.mark.usefixtures("children_here")


@contextmanager
def files_of_at_most(size):
    """Every library's writes then fail, as on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


@pytest.mark.parametrize(
    "command, size",
    [
        ("export --to out", 4000),
        ("export --to out --merge", 60_000),
        ("eval", 4000),
        ("runs report --to out", 4000),
        ("init out", 4000),
    ],
)
def test_a_full_disk_gets_a_message_and_leaves_no_file(run, flash, project, command, size):
    def files():
        return {path for path in project.rglob("*") if path.is_file()}

    before = files()
    with files_of_at_most(size):
        result = flash(*command.split())
    assert result.code and "Traceback" not in result.err and files() == before
    assert "the disk is full" in result.err or "(File too large)" in result.err


def test_an_evaluation_that_cannot_be_kept_says_so_and_spoils_no_other(run, flash, monkeypatch):
    from flash.evaluation import evaluate

    def keep_half(*given):
        with files_of_at_most(50):
            keep(*given)

    keep = evaluate.keep_evaluation
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "keep_evaluation", keep_half)
        result = flash("eval", "--measure", "loss")
    assert result.code == 0 and "is not kept" in result.err
    assert flash("eval", "--measure", "loss").code == 0
    assert (run.path / "evaluations.jsonl").read_text().count('{"run"') == 1


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize(
    "command",
    ["export letters/step-4 --to out", "eval letters/step-4", "eval --against letters/step-4"],
)
def test_a_checkpoint_that_is_pruned_meanwhile(run, flash, monkeypatch, command, is_checked):
    def pruned(folder):
        shutil.rmtree(folder)
        return damage(folder)

    def pruned_when_found(*given):
        shutil.rmtree(run.path / "checkpoints" / "step-4") if given[2] == 4 else None
        return found(*given)

    damage, found = trained.damage, trained.Trained
    if is_checked:
        monkeypatch.setattr(trained, "Trained", pruned_when_found)
    else:
        monkeypatch.setattr(trained, "damage", pruned)
    result = flash(*command.split())
    assert result.code == 2 and "step-4 is gone: a run in progress prunes" in result.err
    assert not Path("out").exists()

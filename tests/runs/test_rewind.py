import json
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from flash.runs import jsonl
from flash.runs.checkpoints import save_checkpoint
from flash.runs.directory import RunDirectory
from flash.runs.rewind import rewind


@given(st.lists(st.text("ab\n", max_size=12)).map("".join), st.integers(1, 9))
def test_lines_are_read_backwards_across_any_block_boundary(tmp_path, monkeypatch, text, block):
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", block)
    (tmp_path / "file").write_text(text)
    lines = text.encode().split(b"\n")[:-1]
    expected = list(zip(accumulate(len(line) + 1 for line in lines), lines, strict=True))
    assert list(jsonl.lines_backwards(tmp_path / "file")) == expected[::-1]


def history(steps):
    """Every write of a run that saves and evaluates each second step, in order."""
    for step in range(steps + 1):
        if step:
            yield "samples", {"step": step, "split": "train"}
            yield "metrics", {"step": step, "loss": 1}
        if step and step % 2 == 0:
            yield "checkpoint", {"step": step}
        if step % 2 == 0:
            yield "samples", {"step": step, "split": "eval"}
            yield "metrics", {"step": step, "eval_loss": 1}


def test_a_kill_in_any_write_is_taken_back_to_what_the_checkpoint_covers(tmp_path):
    writes = list(history(5))
    for done in range(len(writes)):
        run = RunDirectory(tmp_path / str(done))
        run.path.mkdir()
        for name, record in writes[:done]:
            if name == "checkpoint":
                save_checkpoint(run, record["step"], lambda _: None)
            else:
                jsonl.append(run.path / f"{name}.jsonl", [record])
        name, record = writes[done]
        with (run.path / f"{name}.jsonl").open("a") as torn:
            torn.write(json.dumps(record))

        step, warnings = rewind(run)

        saved = [record["step"] for name, record in writes[:done] if name == "checkpoint"]
        assert (step, warnings) == (max(saved, default=0), [])
        covered = list(history(step))
        covered = covered if done >= len(covered) else covered[:-2]
        for path in (run.metrics_file, run.samples_file):
            lines = path.read_text().splitlines() if path.exists() else []
            assert list(map(json.loads, lines)) == [r for name, r in covered if name == path.stem]

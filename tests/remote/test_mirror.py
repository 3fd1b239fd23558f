"""A run directory, through a store and out again."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.remote import mirror
from flash.remote.store import Unreachable, open_store
from flash.runs.directory import RunDirectory

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1" / "finished"
FRESH_DIGESTS = mirror._remembered_digests.__wrapped__
STEPS = st.integers(1, 3)
EDITS = st.one_of(
    st.tuples(st.just("append"), st.binary(max_size=20)),
    st.tuples(st.just("cut"), st.integers(0, 30)),
    st.tuples(st.just("save"), STEPS),
    st.tuples(st.just("prune"), STEPS),
    st.tuples(st.just("sync"), st.none()),
    st.tuples(st.just("cut_short"), st.integers(0, 4)),
)


class Memory(dict):
    writes_left, written = None, 0

    def read(self, name):
        return self.get(name)

    def write(self, name, data):
        if self.writes_left == 0:
            raise Unreachable
        self.writes_left = self.writes_left and self.writes_left - 1
        self[name], self.written = data, self.written + len(data)

    def delete(self, name):
        self.pop(name, None)


def everything(_):
    return True


def contents(run):
    files = (path for path in run.path.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(run.path)): path.read_bytes() for path in files}


@settings(max_examples=60)
@given(st.lists(EDITS, max_size=14))
def test_the_copy_is_always_a_state_that_the_run_was_in(monkeypatch, edits):
    monkeypatch.setattr(mirror, "BLOCK_BYTES", 8)
    # These files count as large, and change more often than the clock ticks.
    monkeypatch.setattr(mirror, "_remembered_digests", FRESH_DIGESTS)
    with tempfile.TemporaryDirectory() as folder:
        run, copy = RunDirectory(Path(folder, "run")), RunDirectory(Path(folder, "copy"))
        run.path.mkdir()
        run.record_file.write_text("{}")
        store, metrics, whole = Memory(), b"", {}
        for edit, value in [*edits, ("sync", None)]:
            metrics = metrics + value if edit == "append" else metrics
            run.metrics_file.write_bytes(metrics := metrics[:value] if edit == "cut" else metrics)
            if edit == "save":
                run.checkpoint(value).mkdir(parents=True, exist_ok=True)
                (run.checkpoint(value) / "weights").write_bytes(bytes([value]) * 11)
            elif edit == "prune":
                shutil.rmtree(run.checkpoint(value), ignore_errors=True)
            elif edit in ("sync", "cut_short"):
                store.writes_left = value
                try:
                    mirror.push(run, store)
                    whole = contents(run)
                except Unreachable:
                    pass
                mirror.pull(store, copy, everything)
                assert contents(copy) == whole


def test_a_log_that_grows_costs_only_its_end(tmp_path):
    run, store = RunDirectory(shutil.copytree(FIXTURE, tmp_path / "run")), Memory()
    run.samples_file.write_bytes(b"".join(b"%9d\n" % n for n in range(500_000)))
    mirror.push(run, store)
    store.written, names = 0, len(store)
    with run.samples_file.open("ab") as samples:
        samples.write(b"more\n")
    mirror.push(run, store)
    assert 0 < store.written < mirror.BLOCK_BYTES and len(store) == names


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_run_comes_out_of_storage_as_it_went_in(tmp_path, request, kind):
    root = request.getfixturevalue("bucket") if kind == "s3" else f"file://{tmp_path}"
    store, run = (
        open_store(f"{root}/a é*[1]"),
        RunDirectory(shutil.copytree(FIXTURE, tmp_path / "a")),
    )
    copy = RunDirectory(tmp_path / "copy")
    mirror.push(run, store)
    mirror.pull(store, copy, lambda folder: folder == "checkpoints/step-2")
    assert copy.checkpoint_steps() == [2] and not copy.adapter.exists()

    shutil.rmtree(run.checkpoint(2))
    mirror.push(run, store, is_last=True)
    mirror.pull(store, copy, everything)
    assert contents(copy) == contents(run)
    assert store.read("checkpoints/step-2/state.json") is None
    assert store.read("metrics.jsonl") == run.metrics_file.read_bytes()


def test_damaged_weights_never_replace_whole_ones(tmp_path):
    run, store = RunDirectory(FIXTURE), Memory()
    mirror.push(run, store)
    store["adapter/adapter_model.safetensors"] = b"damaged"
    with pytest.raises(Unreachable, match="damaged"):
        mirror.pull(store, copy := RunDirectory(tmp_path), everything)
    assert not copy.adapter.exists()


def test_a_store_cannot_write_outside_the_run(tmp_path):
    names = ["../out", "/out", "logs/../../out", "adapter/../../out", ".lock", "remote.json"]
    store = Memory({mirror.MANIFEST: json.dumps(dict.fromkeys(names, ())).encode()})
    assert mirror.pull(store, RunDirectory(tmp_path / "run"), everything) == {}
    assert not any(tmp_path.iterdir())

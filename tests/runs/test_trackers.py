"""The real libraries, offline and with their telemetry off."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import flash as api
from flash.runs.trackers import tracking

pytestmark = pytest.mark.usefixtures("children_here")
READ_MLFLOW = """
import json, sys, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("flash").experiment_id])
points = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
history = {name: [[one.step, one.value] for one in points[name]] for name in points}
print(json.dumps([run.info.status, run.data.params, history]))
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (settings | {"MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri()}).items():
        monkeypatch.setenv(name, value)


def history(run):
    found = {}
    for line in sorted(run.metrics() + run.metrics("eval"), key=lambda line: line["step"]):
        for name, value in line.items():
            if name != "step" and value is not None:
                found.setdefault(name, []).append([line["step"], value])
    return found


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "trackers" / "tensorboard")).Reload()
    return {n: [[s.step, s.value] for s in events.Scalars(n)] for n in events.Tags()["scalars"]}


def in_wandb(run):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.path.glob("trackers/wandb/wandb/offline-*/*.wandb")
    # LevelDB's log format: a header, then pieces of records in blocks of 32 KiB.
    data, at, piece, found = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        piece, at = piece + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            items, piece = Record.FromString(piece).history.item, b""
            line = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}
            for name in (name for name in line if name != "step" and name[0] != "_"):
                found.setdefault(name, []).append([line["step"], line[name]])
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, points in expected.items():
        assert found[name] == [[step, pytest.approx(value, rel=1e-5)] for step, value in points], (
            name
        )


def test_each_tracker_gets_every_metric_under_its_name_in_the_run_directory(project):
    # MLflow's file store, which spares this test a database, cannot hold reward beside reward/PART.
    Path("environment.py").write_text("def reward(completion):\n    return len(set(completion))")
    earlier = psutil.Process().children(recursive=True)
    run = api.train("grpo", None, {"tracking.to": ["wandb", "tensorboard", "mlflow"]}, quiet=True)
    assert not [warning for warning in run.summary["warnings"] if "metrics" in warning]
    assert psutil.Process().children(recursive=True) == earlier
    assert_same(in_tensorboard(run), history(run))
    assert_same(in_wandb(run), history(run))

    run.resume({"train.steps": 3, "tracking.to": "mlflow"}, quiet=True)
    read = subprocess.run([sys.executable, "-c", READ_MLFLOW], capture_output=True, check=True)
    status, parameters, found = json.loads(read.stdout.splitlines()[-1])
    assert (status, parameters["lora.rank"]) == ("FINISHED", "4")
    assert_same(found, history(run))


def test_tensorboard_forgets_the_steps_that_a_resume_goes_back_over(project):
    values = {"tracking.to": "tensorboard", "train.steps": 3, "train.save_every": 1}
    run = api.train("grpo", None, values, quiet=True).checkpoints[1].resume(quiet=True)
    assert_same(in_tensorboard(run), history(run))


@pytest.mark.parametrize(
    "program, cause",
    [
        ("raise ConnectionError('https://me:swordfish@tracker')", "ConnectionError"),
        ("import os; os.abort()", "ended with code -6"),
        ("import time; time.sleep(600)", "did not finish in time"),
        (None, "pip install '.[wandb]'"),
    ],
)
def test_a_tracker_that_fails_hangs_or_is_missing_costs_a_warning(
    project, flash, monkeypatch, program, cause
):
    if program:
        Path("broken").mkdir()
        Path("broken/wandb.py").write_text(program.replace("Error('", "Error('ConnectionError "))
        monkeypatch.setenv("PYTHONPATH", str(project / "broken"))
    else:
        monkeypatch.setattr(tracking, "find_spec", lambda _: None)
    earlier = psutil.Process().children(recursive=True)
    patience = 0.2 if "time" in cause else 60
    result = flash("train", "sft", "tracking.to=wandb", f"tracking.finish_seconds={patience}")
    run = api.Run()
    assert (result.code, run.state, result.err.count(cause)) == (0, "succeeded", 1)
    assert any(cause in warning for warning in run.summary["warnings"])
    assert not [log for log in run.path.glob("logs/*") if b"swordfish" in log.read_bytes()]
    assert psutil.Process().children(recursive=True) == earlier

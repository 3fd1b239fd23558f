"""One detached run, cancelled and resumed, seen through the commands that watch it."""

import json
import subprocess

from tests.forking import FORKING_PATH
from tests.supervision.drills import FLASH, drill

SLOW_REWARD = """
import glob, os, time
def reward(completion):
    print("calling the judge with", os.environ["JUDGE"])
    # Slow only while the cancel is on its way.
    night = os.path.join(os.path.dirname(__file__), "runs/night")
    if glob.glob(f"{night}/checkpoints/*") and "cancelled" not in open(f"{night}/run.json").read():
        time.sleep(0.05)
    return sum(map(str.isalpha, completion))
print("loaded", os.environ["JUDGE"])
"""


def test_a_detached_run_is_cancelled_and_resumed(project, flash, monkeypatch, capfd):
    (project / "environment.py").write_text(SLOW_REWARD)
    monkeypatch.setenv("JUDGE", "swordfish-123")
    monkeypatch.setenv("PYTHONPATH", FORKING_PATH)
    words = [
        *("grpo", "output=runs/night", "train.steps=12", "train.save_every=3", "data.eval=null"),
        *("teacher.api_key_env=JUDGE", "engine.agent_loop_workers=1"),
    ]

    run = drill(["cancel"], words, patience_seconds=120)

    printed = "".join(capfd.readouterr())
    assert "flash runs logs runs/night --follow" in printed and "loaded [redacted]" in printed
    assert not any(b"swordfish" in p.read_bytes() for p in run.path.rglob("*") if p.is_file())
    states = [attempt.get("failure") or attempt["state"] for attempt in run.record()["attempts"]]
    assert states == ["cancelled", "succeeded"]
    log = flash("runs", "logs").out
    assert "judge with [redacted]" in log and "step 12" in log
    assert "cancelled" in flash("runs", "show").out


def test_a_detached_command_is_refused_in_the_foreground(project):
    (project / "run").mkdir()
    record = {"format": 2, "state": "failed"}
    (project / "run" / "run.json").write_text(json.dumps(record))
    command = [*FLASH, "runs", "resume", "run", "--detach"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "newer Flash" in refused.stderr
    assert [path.name for path in (project / "run").iterdir()] == ["run.json"]

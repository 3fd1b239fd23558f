"""One detached run, cancelled and resumed, seen through the commands that watch it."""

import json
import subprocess

from tests.supervision.drills import FLASH, drill

SLOW_REWARD = """
import os, time
def reward(completion):
    print("calling the judge with", os.environ["JUDGE"])
    time.sleep(0.03)
    return sum(map(str.isalpha, completion))
print("loaded", os.environ["JUDGE"])
"""


def test_a_detached_run_is_cancelled_and_resumed(project, flash, monkeypatch, capfd):
    (project / "environment.py").write_text(SLOW_REWARD)
    monkeypatch.setenv("JUDGE", "swordfish-123")
    words = [
        *("grpo", "output=runs/night", "train.steps=12", "train.save_every=3", "data.eval=null"),
        "teacher.api_key_env=JUDGE",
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

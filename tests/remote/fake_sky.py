"""Stands in for the `sky` command. It notes what it is asked, and answers from sky.json."""

import json
import os
import sys
from pathlib import Path

file, words = Path(os.environ["FAKE_SKY"]), sys.argv[1:]
state = json.loads(file.read_text())
state["calls"].append(words)
if " ".join(words[:2]) == state.get("fails"):
    sys.exit("\x1b[31msky.exceptions.ResourcesUnavailableError: no quota\x1b[0m")
if words[:2] == ["jobs", "launch"]:
    names = [word.removeprefix("--secret=") for word in words if word.startswith("--secret=")]
    state["task"] = Path(words[2]).read_text()
    state["secrets"] = {name: os.environ[name] for name in names}
    name = words[words.index("--name") + 1]
    state["jobs"].append({"job_id": 7, "job_name": name, "status": "STARTING"})
elif words[:2] == ["jobs", "cancel"]:
    state["jobs"][-1]["status"] = "CANCELLED"
elif words[:2] == ["jobs", "queue"] and not state["jobs"]:
    sys.exit("sky.exceptions.ClusterNotUpError: No in-progress managed jobs.")
else:
    print("[a line about the API server]")
    print(json.dumps(state[words[0]], indent=2))
file.write_text(json.dumps(state))

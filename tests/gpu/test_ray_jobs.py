"""A verl run through Ray's Jobs API, on a head that this starts. It needs an NVIDIA GPU."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.workloads import ROOT, TASKS
from flash.runs.directory import RunDirectory
from tests.remote.cluster import Cluster

pytestmark = pytest.mark.timeout(600)
TASK = replace(TASKS["small"], prompts=4, completion_tokens=64, steps=4, learning_rate=2e-3)


def test_a_verl_run_goes_through_ray_jobs_and_its_adapter_comes_home(bench):
    run, config = RunDirectory(bench.folder / "on-ray"), bench.folder / "on-ray.json"
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))])}
    with Cluster(path) as cluster:
        cluster.start_head(num_cpus=4, num_gpus=1)
        values = bench.flash_config(TASK, run.path)
        # The model stays where it is, as on a cluster's volume. The data and the reward are sent.
        mounts = [values["model"]] * values["model"].startswith("/")
        worker = {"address": cluster.address, "python": sys.executable, "mounts": mounts}
        worker["share_gpus"] = True
        config.write_text(json.dumps(values | {"worker": worker}))
        flash = subprocess.run(
            [sys.executable, "-m", "flash", "train", "grpo", config, "engine.agent_loop_workers=1"],
            cwd=bench.folder,
            env=os.environ | path | {"RAY_AUTH_TOKEN": cluster.token},
        )
        assert flash.returncode == 0, run.log_file.exists() and run.log_file.read_text()[-6000:]
        assert cluster.get(f"jobs/{run.job_handle()['job']}")["status"] in ("RUNNING", "SUCCEEDED")

    plan, steps = json.loads((run.path / "plan.json").read_text()), run.metrics()
    print(f"\n{plan['gpu']}: {[round(line['step_seconds'], 2) for line in steps]} s a step")
    assert (run.record()["state"], plan["backend"]) == ("succeeded", "verl")
    assert [line["step"] for line in steps] == list(range(1, TASK.steps + 1))
    assert all(line["grad_norm"] > 0 and line["rollout_kl"] < 0.005 for line in steps)
    assert (run.adapter / "adapter_model.safetensors").is_file()

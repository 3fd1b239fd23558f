"""The verl child, on CPUs. Only a GPU run shows that vLLM's side works."""

import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from flash.backends.launch import launch_for
from flash.runs.supervisor import Launch, supervise
from flash.workers.inputs import scratch_folder
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="verl runs on Linux")


def run_on_cpu(job):
    """Returns the command lines of the processes that the run had."""
    started = {}

    def note_processes(_):
        for process in psutil.Process().children(recursive=True):
            try:
                started[process] = " ".join(process.cmdline())
            except psutil.Error:
                continue

    with scratch_folder() as scratch:
        launch = launch_for(replace(job, scratch=scratch))
        command = [sys.executable, "-m", "tests.verl_on_cpu", launch.command[-1]]
        environment = launch.environment | {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "VERL_USE_EXTERNAL_MODULES": "tests.verl_on_cpu.platform",
            "CUDA_VISIBLE_DEVICES": "0,1",
        }
        supervise(Launch(command, environment), job.run, note_processes)
    assert not [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    return list(started.values())


@pytest.mark.parametrize(
    "gpus, pins",
    [
        (1, ["engine.engine_mode=sleep", "engine.offload_trainer=true"]),
        (2, ["engine.shard_trainer=true", "engine.micro_batch_tokens=200", "grpo.kl_coef=0.01"]),
    ],
)
def test_verl_workers_train_the_adapter_that_the_sampler_then_uses(make_job, project, gpus, pins):
    model = tiny.save_model(project / "a b,c='d' ${é}")
    job = make_job(
        f"model={model}",
        "worker.gpu=h100",
        f"worker.gpus={gpus}",
        "train.steps=4",
        f"verl_overrides=+ray_kwargs.ray_init.num_gpus={gpus}",
        f"engine.ray_cpus={4 * gpus}",
        "engine.agent_loop_workers=1",
        *pins,
    )

    processes = run_on_cpu(job)

    steps = [line for line in job.run.metrics() if "loss" in line]
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 and line["rollout_kl"] < 0.002 for line in steps)
    weights = load_file(job.run.checkpoint(4) / "adapter_model.safetensors")
    assert all(weight.dtype == torch.float32 and weight.any() for weight in weights.values())
    assert any("raylet" in command for command in processes)
    assert not any("dashboard/dashboard.py" in command for command in processes)

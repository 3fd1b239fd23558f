"""The verl child, on CPUs. Only a GPU run shows that vLLM's side works."""

import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from flash.launch.inputs import scratch_folder
from flash.runs.jsonl import Follower
from flash.runs.rewind import rewind
from flash.supervision.commands import launch_for
from flash.supervision.supervisor import Launch, supervise
from tests import tiny
from tests.algorithms.test_dpo import write_preferences
from tests.conftest import train_here
from tests.rollouts.test_ahead import SLOW, TWO_TURNS
from tests.supervision.drills import is_alive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="verl runs on Linux")


def run_on_cpu(job, module="tests.verl_on_cpu", **variables):
    """Returns the command lines of the processes that the run had."""
    started = {}

    def note_processes(_):
        for process in psutil.Process().children(recursive=True):
            try:
                # One that is exiting has no command line any more.
                started[process] = " ".join(process.cmdline()) or started.get(process, "")
            except psutil.Error:
                continue

    with scratch_folder() as scratch:
        launch = launch_for(replace(job, scratch=scratch))
        command = launch.command
        if job.algorithm_spec.generates:
            command = [sys.executable, "-m", module, *command[-2:]]
        environment = launch.environment | {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "VERL_USE_EXTERNAL_MODULES": "tests.verl_on_cpu.platform",
            "CUDA_VISIBLE_DEVICES": "0,1",
        }
        supervise(Launch(command, environment | variables), job.run, note_processes)
    events = Follower(job.run.events_file).read()
    assert not [e for e in events if "instead of packing" in str(e) or "without fused" in str(e)]
    assert not [command for process, command in started.items() if is_alive(process)]
    return list(started.values())


def verl_job(make_job, algorithm, gpus, *settings):
    ray = [
        f"verl_overrides=+ray_kwargs.ray_init.num_gpus={gpus}",
        f"engine.ray_cpus={4 * gpus}",
        "engine.agent_loop_workers=1",
    ]
    worker = [
        "worker.gpu=h100",
        f"worker.gpus={gpus}",
        *(ray if algorithm not in ("sft", "dpo") else []),
    ]
    return make_job("train.steps=4", *worker, *settings, algorithm=algorithm)


def steps_of(job):
    steps = [line for line in job.run.metrics() if "loss" in line]
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    weights = load_file(job.run.checkpoint(4) / "adapter_model.safetensors")
    assert all(weight.dtype == torch.float32 and weight.any() for weight in weights.values())
    return steps


@pytest.mark.parametrize(
    "pin", ["merge_adapter=true", "merge_adapter=false", "single_process=false"]
)
def test_grpo_trains_the_adapter_that_the_sleeping_sampler_then_uses(make_job, project, pin):
    model = tiny.save_model(project / "a b,c='d' ${é}")
    settings = (f"model={model}", "engine.offload_trainer=true", "grpo.kl_coef=0.01")
    job = verl_job(make_job, "grpo", 1, *settings, f"engine.{pin}")

    processes = run_on_cpu(job)

    assert all(line["grad_norm"] > 0 and line["rollout_kl"] < 0.002 for line in steps_of(job))
    assert any("raylet" in command for command in processes) == (pin == "single_process=false")
    assert not any("dashboard/dashboard.py" in command for command in processes)
    assert all(
        "--listen-port=0 " in command for command in processes if "--raylet_socket" in command
    )


def test_episodes_run_ahead_while_the_engine_sleeps_between_steps(make_job, project):
    (project / "environment.py").write_text(SLOW)
    job = verl_job(
        make_job, "grpo", 1, *TWO_TURNS, "rollout.run_ahead=1", "engine.engine_mode=sleep"
    )

    run_on_cpu(job)

    steps = steps_of(job)
    assert all(line["turns"] == 2 and line.get("rollout_kl", 0) < 0.002 for line in steps)
    assert max(line["max_staleness"] for line in steps) <= 1


def test_opd_shards_student_and_teacher_over_two_workers(make_job, project):
    teacher = f"teacher.model={tiny.save_model(project / 'teacher', 'qwen3', seed=1)}"
    # Qwen3's own checkpoints store the tied head too.
    weights = load_file(file := project / "teacher" / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, file, {"format": "pt"})
    settings = ("engine.shard_trainer=true", "engine.micro_batch_tokens=200", "opd.loss=forward_kl")
    job = verl_job(make_job, "opd", 2, teacher, *settings)

    run_on_cpu(job)

    steps = steps_of(job)
    assert all(line["rollout_kl"] < 0.002 and line["teacher_coverage"] == 1 for line in steps)
    assert steps[-1]["loss"] < steps[0]["loss"]


@pytest.mark.parametrize("gpus, is_sharded_moe", [(1, False), (2, False), (2, True)])
def test_verls_sft_trainer_agrees_with_the_embedded_backend(
    make_job, project, gpus, is_sharded_moe
):
    settings = ("train.batch_size=7", "engine.micro_batch_tokens=100", "train.learning_rate=1e-3")
    if is_sharded_moe:
        settings += (f"model={tiny.save_model(project / 'moe', 'qwen2_moe')}",)
    sharding = f"engine.shard_trainer={is_sharded_moe}"
    job = verl_job(make_job, "sft", gpus, *settings, sharding, "train.save_every=2")
    reference = make_job("train.steps=4", *settings, algorithm="sft")

    run_on_cpu(job)
    if gpus > 1 and not is_sharded_moe:
        # Every rank has to take up the checkpoint.
        run_on_cpu(replace(job, start_step=rewind(job.run, 2)[0]))
    train_here(reference)

    assert job.plan["packing"] and not reference.plan["packing"]
    for ours, theirs in zip(job.run.metrics(), reference.run.metrics(), strict=True):
        for name in {"loss", "grad_norm", "eval_loss"} & ours.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=0.02)
    steps_of(job)


def test_dpo_on_two_verl_ranks_agrees_with_the_embedded_backend(make_job, project):
    write_preferences(project)
    # The last step of an epoch has one pair, which leaves a rank with none.
    settings = ("train.batch_size=13", "engine.micro_batch_tokens=100", "train.learning_rate=1e-3")
    job = verl_job(make_job, "dpo", 2, *settings)
    reference = make_job("train.steps=4", *settings, algorithm="dpo")

    run_on_cpu(job)
    train_here(reference)

    for ours, theirs in zip(job.run.metrics(), reference.run.metrics(), strict=True):
        for name in {"loss", "grad_norm", "margin", "eval_loss", "eval_margin"} & ours.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=0.03, abs=2e-3)
    assert ours["eval_accuracy"] == 1

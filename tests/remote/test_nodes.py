"""verl's own workers on two nodes of a real cluster, on CPUs. It takes minutes, so it is opt-in."""

import json
import os
import sys
from pathlib import Path

import pytest

from flash.runs.directory import RunDirectory
from tests.conftest import train_here
from tests.remote.cluster import Cluster
from tests.remote.conftest import linux_only, steps_of

pytestmark = [
    linux_only,
    pytest.mark.timeout(1800),
    pytest.mark.skipif("SLOW_TESTS" not in os.environ, reason="Set SLOW_TESTS=1"),
]
STAND_INS = Path(__file__).with_name("without_gpus")
WITHOUT_GPUS = {
    "PATH": os.pathsep.join([str(STAND_INS), str(Path(sys.executable).parent), os.defpath]),
    "PYTHONPATH": os.pathsep.join([str(STAND_INS), str(STAND_INS.parents[2])]),
}
# The nodes do not have this, so their workers run only if it reaches them.
ON_CPUS = "worker.env.VERL_USE_EXTERNAL_MODULES=tests.verl_on_cpu.platform"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(WITHOUT_GPUS) as cluster:
        cluster.start_head(num_cpus=0)
        for card in "01":
            cluster.add_node({"CUDA_VISIBLE_DEVICES": card}, num_cpus=2, num_gpus=1)
        yield cluster


@pytest.fixture
def train(cluster, project, flash, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
    (shared := project / ".shared").mkdir()
    worker = (f"worker.address={cluster.address}", f"worker.shared_folder={shared}", ON_CPUS)

    def run(algorithm, *words):
        result = flash("train", algorithm, "output=run", "train.steps=4", *worker, *words)
        run = RunDirectory(project / "run")
        assert result.code == 0, result.err + run.log_file.read_text()
        assert steps_of(run) == [1, 2, 3, 4] and run.adapter.is_dir() and not any(shared.iterdir())
        return run, json.loads((run.path / "plan.json").read_text())

    return run


def test_grpo_spans_the_nodes_and_is_planned_for_the_smaller_card(train):
    run, plan = train("grpo", "worker.nodes=2", "engine.agent_loop_workers=1")

    assert (plan["gpu"], plan["gpus"], plan["nodes"]) == ("NVIDIA L4", 2, 2)
    steps = [line for line in run.metrics() if "loss" in line]
    assert all(line["grad_norm"] > 0 and line["rollout_kl"] < 0.002 for line in steps)


def test_sft_across_the_nodes_agrees_with_the_embedded_backend(train, make_job):
    settings = ("train.batch_size=7", "engine.micro_batch_tokens=100", "train.learning_rate=1e-3")
    run, _ = train("sft", "worker.nodes=2", *settings)
    train_here(reference := make_job("train.steps=4", *settings, algorithm="sft"))

    for ours, theirs in zip(run.metrics(), reference.run.metrics(), strict=True):
        for name in {"loss", "grad_norm", "eval_loss"} & ours.keys():
            assert ours[name] == pytest.approx(theirs[name], rel=0.02)


def test_one_node_plans_for_the_card_that_it_gets_and_starts_a_ray_of_its_own(train):
    own_ray = ("engine.single_process=false", "verl_overrides=+ray_kwargs.ray_init.num_gpus=1")
    _, plan = train("grpo", "engine.agent_loop_workers=1", *own_ray)

    assert plan["gpu"] in ("NVIDIA L4", "NVIDIA H100 80GB HBM3")
    assert (plan["backend"], plan["gpus"], plan["nodes"]) == ("verl", 1, 1)

"""Plans for machines elsewhere."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.backends.verl.compose import compose
from flash.config.schema import EngineConfig
from flash.config.worker import WorkerConfig
from flash.errors import InputError
from flash.hardware.facts import Machine
from flash.hardware.gpus import CATALOGUE
from flash.plan.facts import Workload
from flash.plan.timing import SPEEDS, run_seconds
from flash.plan.verl import plan_verl
from flash.remote.ray.needs import Needs, largest_card
from tests import shapes

MEASURED = json.loads((Path(__file__).parents[2] / "benchmarks/results/speed.json").read_text())


def planned(name, machine, prompts=16, completion_tokens=256):
    shape, adapter = shapes.shape_and_adapter(name)
    load = Workload(prompts, 8, 256, completion_tokens, 16, adapter.parameters)
    return shape, load, plan_verl(shape, load, machine, EngineConfig())


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    ("algorithm", "model"),
    [("grpo", "dense-4b"), *((name, "hybrid-moe-35b") for name in ("grpo", "sft", "opd"))],
)
def test_plans_for_eight_gpus_a_node_compose_with_verls_config(
    project, flash, algorithm, model, nodes
):
    from verl.utils.config import omega_conf_to_dataclass

    folder = shapes.save_config(model, project / model)
    words = [f"model={folder}", f"teacher.model={folder}", f"worker.nodes={nodes}"]
    plan = flash("plan", algorithm, "--gpu", "h100", "--gpus", "8", "--json", *words).json
    config = compose(algorithm, plan["overrides"])

    assert (plan["gpus"], plan["nodes"]) == (8 * nodes, nodes)
    assert plan["memory"]["peak_bytes"] <= plan["memory"]["budget_bytes"]
    if algorithm != "sft":
        assert config.trainer.n_gpus_per_node == 8
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        assert 8 % rollout.tensor_model_parallel_size == 0
        assert not rollout.enable_sleep_mode or model != "hybrid-moe-35b"


@given(
    st.sampled_from(["dense-8b", "dense-70b", "hybrid-moe-35b"]),
    st.sampled_from(["l4", "l40s", "h100"]),
    st.sampled_from([1, 2, 4, 8]),
    st.integers(2, 4),
)
def test_an_engine_never_spans_nodes(name, card, gpus, nodes):
    try:
        *_, plan = planned(name, Machine(CATALOGUE[card], gpus * nodes, nodes=nodes))
    except InputError as refusal:
        assert "needs about" in str(refusal)
    else:
        assert gpus % plan["tensor_parallel_size"] == 0


@pytest.mark.parametrize(
    ("task", "name", "sizes"), [("small", "small", (16, 256)), ("real", "dense-4b", (8, 1024))]
)
def test_the_estimate_of_a_step_is_near_what_an_h100_took(task, name, sizes):
    estimate = run_seconds(*planned(name, Machine(CATALOGUE["h100"]), *sizes), 1, 0)
    assert estimate == pytest.approx(MEASURED[task]["flash"]["step_seconds"], rel=0.3)
    assert run_seconds(*planned(name, Machine(CATALOGUE["l40s"]), *sizes), 1, 0) > estimate


def test_every_card_has_a_speed():
    assert SPEEDS.keys() == CATALOGUE.keys()


def test_a_named_card_is_asked_for_by_rays_name_for_it():
    from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager as Nvidia

    cards = {
        "h100": "NVIDIA H100 80GB HBM3",
        "a100-40gb": "NVIDIA A100-SXM4-40GB",
        "l4": "NVIDIA L4",
        "l40s": "NVIDIA L40S",
        "rtx4090": "NVIDIA GeForce RTX 4090",
        "rtx6000ada": "NVIDIA RTX 6000 Ada Generation",
    }
    nodes = [
        {"CPU": 8, "GPU": 2, f"accelerator_type:{Nvidia._gpu_name_to_accelerator_type(name)}": 1}
        for name in cards.values()
    ]
    for key, own in zip(cards, nodes, strict=True):
        needs = Needs.of(WorkerConfig(gpu=key, gpus=2), nodes)
        assert [node for node in nodes if needs.are_met_by([node])] == [own]
    assert not Needs.of(WorkerConfig(gpu="b200"), nodes).are_met_by(nodes)
    assert largest_card(nodes[2:]).key == "rtx6000ada"

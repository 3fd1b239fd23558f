"""The planner's estimate of host memory, and what it does on a host that is too small."""

import re
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from flash.config.schema import EngineConfig
from flash.errors import InputError
from flash.hardware.facts import Machine, MeasuredMachine
from flash.hardware.gpus import CATALOGUE
from flash.launch import planning
from flash.models.facts import ModelShape
from flash.plan.facts import Workload
from flash.plan.verl import plan_verl
from flash.units import GIB

DENSE = ModelShape("8B", 8 * 10**9, 152_000, 32_768, 4096, 36, 36, 32, 8, 128, 2048, 12_288)
MOE = replace(DENSE, name="30B", parameters=30 * 10**9, experts=128)


def plan(model=DENSE, host=None, gpu="h100", gpus=1, completion=2560, teacher=None, **pins):
    machine = Machine(CATALOGUE[gpu], gpus)
    if host:
        machine = MeasuredMachine(CATALOGUE[gpu], gpus, memory_bytes=host * GIB)
    load = Workload(16, 8, 256, completion, 16, 40_000_000, teacher=teacher)
    return plan_verl(model, load, machine, EngineConfig(**pins))


def test_each_gpu_has_its_own_sleeping_and_offloaded_weights():
    parts = plan(gpus=2, teacher=DENSE, offload_trainer=True).host_memory.parts
    both = 2 * 2 * DENSE.parameters
    assert parts["offloaded_trainer_weights"] == parts["offloaded_teacher_weights"] == both
    assert both <= parts["sleeping_engine_weights"] <= 2 * both
    assert plan(engine_mode="resident").host_memory.parts.keys() == {"processes"}


@pytest.mark.parametrize("gpus", [2, 8])
def test_a_sharded_mixture_of_experts_is_on_the_host_once(gpus):
    def parts(model):
        return plan(model, gpus=gpus, completion=0, shard_trainer=True).host_memory.parts

    assert parts(MOE)["sharded_loading"] == 2 * MOE.parameters
    assert "sharded_loading" not in parts(DENSE)


def test_a_small_host_gets_a_layout_that_it_can_hold():
    roomy, small = plan(host=256, gpu="l40s"), plan(host=16, gpu="l40s")
    assert (roomy["engine_mode"], small["engine_mode"]) == ("sleep", "resident")
    assert "host memory" in small.settings["engine_mode"].reason


def test_only_a_known_size_is_refused():
    pins = {"gpus": 8, "offload_trainer": True}
    assert plan(**pins).host_memory.peak > Machine.memory_bytes
    with pytest.raises(InputError, match=r"host memory.*has 128 GiB(.|\n)*offload_trainer=null"):
        plan(host=128, **pins)


@settings(max_examples=20)
@given(
    st.sampled_from([DENSE, MOE]),
    st.sampled_from([2, 8, 16, 48, 128]),
    st.sampled_from(["rtx4090", "l40s", "h100"]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0, 256, 4096]),
)
def test_a_plan_fits_its_host_or_names_a_size_that_does(model, host, gpu, gpus, completion):
    work = (gpu, gpus, completion)
    try:
        unlimited = plan(model, None, *work)
    except InputError:
        assume(False)
    try:
        planned = plan(model, host, *work)
    except InputError as error:
        host = int(re.search(r"container with (\d+) GiB", str(error))[1])
        planned = plan(model, host, *work)
    assert planned.host_memory.peak <= host * GIB
    if unlimited.host_memory.peak <= host * GIB:
        # A reason may name the next best layout, which the host can rule out.
        assert all(planned[name] == unlimited[name] for name in unlimited.settings)


def test_a_plan_for_elsewhere_shows_the_need_and_ignores_this_host(project, flash, monkeypatch):
    monkeypatch.setattr(planning, "this_machine", lambda _: MeasuredMachine(None, memory_bytes=1))
    words = ("plan", "grpo", "--gpu", "h100", "engine.engine_mode=sleep")
    host = flash(*words, "--json").json["host_memory"]
    assert host["capacity_bytes"] is None and host["peak_bytes"] == sum(host["parts"].values())
    assert "Estimated host memory" in flash(*words).out

"""The estimate of time, and what the plan says of small cards and of an fp8 cache."""

import pytest

from benchmarks.predictions import measured_runs
from benchmarks.timings import estimated_seconds, measured_seconds, planned_seconds, timed_seconds
from flash.config.schema import EngineConfig
from flash.hardware.facts import Machine
from flash.hardware.gpus import CATALOGUE
from flash.plan.embedded import plan_embedded
from flash.plan.facts import Workload
from flash.units import GIB, gib_apart
from tests import shapes

FITTED = ("real", "small", "real-24-gib", "hybrid", "small-sft", "8b-16gib", "32b-24gib")


def test_the_estimate_keeps_its_stated_error():
    for name, measured in measured_seconds().items():
        ratio = estimated_seconds(measured_runs()[name]) / measured
        assert (0.9 if name in FITTED else 0.55) <= ratio <= 1.05, name


@pytest.mark.parametrize(("task", "measured"), timed_seconds().items())
def test_the_estimate_follows_fused_and_recurrent_decoding(task, measured):
    assert planned_seconds(task) == pytest.approx(measured, rel=0.2 if task == "moe" else 0.07)


@pytest.mark.parametrize(
    ("changes", "gains"),
    [
        ({"architecture": "Qwen3ForCausalLM"}, True),
        ({"architecture": "LlamaForCausalLM"}, True),
        ({"architecture": "Qwen3MoeForCausalLM"}, False),
        ({"architecture": "Gemma2ForCausalLM"}, False),
        ({"architecture": "Qwen3ForCausalLM", "quantization": "fp8"}, False),
    ],
)
def test_fused_decoding_is_counted_only_where_it_is_known_to_gain(changes, gains):
    run = measured_runs()["real"]
    plain = run | {"model": run["model"] | changes}
    fused = plain | {"settings": run["settings"] | {"fused_decoding": True}}
    assert (estimated_seconds(fused) < estimated_seconds(plain)) == gains


def test_attention_makes_a_long_row_dearer_by_the_token():
    def a_token(length):
        run = measured_runs()["real-sft"]
        load = run["workload"] | {"prompt_tokens": length, "mean_prompt_tokens": length}
        settings = run["settings"] | {"micro_batch_tokens": 32_768}
        return estimated_seconds(run | {"workload": load, "settings": settings}) / length

    assert a_token(32_768) > 3 * a_token(1024)


def test_packing_shortens_a_hybrids_step():
    run = measured_runs()["hybrid"]
    packed = run | {"settings": run["settings"] | {"packing": True}}
    assert estimated_seconds(packed) < 0.6 * estimated_seconds(run)


@pytest.fixture
def small(project):
    return f"model={shapes.save_config('small', project / 'small')}"


def test_a_plan_estimates_its_time(small, flash):
    words = ("plan", "grpo", small, "rollout.max_completion_tokens=256", "train.steps=100")
    slow, fast = (flash(*words, "--json", "--gpu", g).json["estimate"] for g in ("rtx4080", "h100"))
    assert slow["step_seconds"] > fast["step_seconds"] and slow["cost"] is None
    assert fast["run_seconds"] == pytest.approx(45 + 100 * fast["step_seconds"], abs=1)
    assert " s a step, and " in flash(*words, "--gpu", "rtx4080").out
    assert flash(*words, "--json").json["estimate"] is None


def test_an_fp8_cache_comes_with_its_cost(small, flash):
    plan = flash("plan", "grpo", small, "--gpu", "h100", "engine.kv_cache_dtype=fp8", "--json")
    assert any("rollout_kl" in warning for warning in plan.json["warnings"])


def test_a_t4_is_told_what_it_can_do(small, flash):
    refused = flash("plan", "grpo", small, "--gpu", "t4")
    assert refused.code == 2 and "worker.backend=embedded" in refused.err
    shape, adapter = shapes.shape_and_adapter("small")
    load = Workload(4, 8, 256, 256, 16, adapter.parameters)
    plan = plan_embedded(shape, load, Machine(CATALOGUE["t4"]), EngineConfig())
    assert (plan["device"], plan["dtype"]) == ("cuda", "float32")


def test_a_need_never_reads_as_what_is_there():
    assert gib_apart(79.66 * GIB, 79.65 * GIB) == ("79.7 GiB", "79.6 GiB")
    assert gib_apart(90 * GIB, 79.65 * GIB) == ("90 GiB", "80 GiB")

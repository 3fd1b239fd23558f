from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.backends.verl.compose import compose
from flash.config.schema import EngineConfig
from flash.errors import InputError
from flash.hardware.facts import Machine
from flash.hardware.gpus import find_gpu
from flash.plan.facts import Workload
from flash.plan.verl import plan_verl
from tests import tiny
from tests.shapes import shape_and_adapter


def engine_arguments(job):
    return compose("grpo", job.overrides).actor_rollout_ref.rollout.engine_kwargs.vllm


def test_the_plan_counts_images_and_tells_the_engine(make_job, project, vision_model, image_rows):
    common = (f"model={vision_model()}", "worker.gpu=h100")
    job = make_job(*common, "data.image_processor_kwargs={size: {longest_edge: 16}}")
    split = make_job(*common)
    for name in ("train.jsonl", "test.jsonl"):
        tiny.write_rows(project / name, [{"prompt": "What?"}] * 4)
    text = make_job(*common)

    assert text.plan["max_model_len"] < job.plan["max_model_len"] < split.plan["max_model_len"]
    assert (job.plan["agent_loop_workers"], text.plan["agent_loop_workers"]) == (4, 8)
    assert job.plan["packing"] and job.plan["merge_adapter"]
    assert job.plan.memory.parts.keys() - text.plan.memory.parts.keys() == {
        "trainer_images",
        "engine_images",
    }
    engine = engine_arguments(job)
    assert engine.limit_mm_per_prompt == {"image": 2, "video": 0}
    assert engine.mm_processor_kwargs == {"size": {"longest_edge": 16}}
    assert "language_model_only" not in engine and engine_arguments(text).language_model_only


def planned(tokens, gpu="h100", gpus=1, values=200_000, **pins):
    shape, adapter = shape_and_adapter("dense-4b")
    shape = replace(shape, tower_parameters=400_000_000, tower_values_per_token=values)
    load = Workload(16, 8, tokens + 50, 64, 16, adapter.parameters, True)
    load = replace(load, images_per_prompt=1, image_tokens=tokens)
    return plan_verl(shape, load, Machine(find_gpu(gpu), gpus), EngineConfig(**pins))


@settings(max_examples=15)
@given(st.integers(64, 4000), st.sampled_from([1, 2]))
def test_a_plan_with_images_fits_and_a_wider_tower_takes_more(tokens, gpus):
    narrow, wide = (planned(tokens, gpus=gpus, values=n).memory for n in (100_000, 400_000))
    assert narrow.peak <= narrow.budget and wide.peak <= wide.budget
    assert wide.parts["engine_images"] >= 2 * 400_000 * tokens
    assert wide.parts["engine_images"] > narrow.parts["engine_images"]


def test_images_that_cannot_fit_get_a_size_that_would():
    with pytest.raises(InputError, match=r"images of about \d+ tokens, through data.image_proc"):
        planned(30_000, "rtx4090")

"""Quantised bases through vLLM's real kernels. These need an NVIDIA GPU."""

import json
import math
from statistics import fmean

import openai
import pytest

import flash as api
from benchmarks.workloads import SHARE
from flash.runs.directory import RunDirectory
from tests import quantized
from tests.gpu.test_agreement import BRIEF, write_config
from tests.gpu.test_serving import QUESTIONS, flash

pytestmark = pytest.mark.timeout(1800)
SLEEP = ("engine.engine_mode=sleep", "engine.offload_trainer=true")
RUNS = {
    "4bit": ("quantization=4bit",),
    "fp8": ("quantization=fp8",),
    "4bit-sleep": ("quantization=4bit", *SLEEP),
    "fp8-ray": ("quantization=fp8", "engine.single_process=false"),
}


def mean_rollout_kl(config, *settings):
    flash("train", "grpo", config, SHARE, *BRIEF, *settings)
    steps = [
        step for step in RunDirectory(config.with_name("run")).metrics() if step["flat_groups"] < 1
    ]
    assert all(0 < step["grad_norm"] < math.inf for step in steps)
    print(f"\n{config.parent.name}: KL {(kl := fmean(step['rollout_kl'] for step in steps)):.5f}")
    return kl


@pytest.mark.parametrize("name", RUNS)
def test_sampler_and_trainer_hold_the_same_values(bench, name):
    assert mean_rollout_kl(write_config(bench, f"quantized-{name}"), *RUNS[name]) <= 0.002


@pytest.mark.parametrize("name", quantized.FORMATS)
def test_they_do_for_each_published_format(bench, name):
    config = write_config(bench, f"published-{name}")
    quantized.save_published(model := config.with_name("model"), name)
    reward = config.with_name("reward.py")
    reward.write_text("def reward(completion): return sum(map(ord, completion)) % 997 / 997")
    small = ("rollout.max_prompt_tokens=768", "rollout.max_completion_tokens=32")
    assert mean_rollout_kl(config, f"model={model}", f"environment={reward}", *small) <= 0.002


@pytest.mark.parametrize("name", ["4bit", "fp8"])
def test_the_adapter_is_served_on_its_base_and_merges(bench, name):
    flash("init", folder := bench.folder / f"served-{name}")
    settings = (f"model={bench.small_model}", f"quantization={name}", "data.eval=null")
    flash("train", "sft", folder / "flash.yaml", *settings, SHARE, f"output={folder / 'run'}")

    with api.Run(folder / "run").serve() as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        for question in QUESTIONS:
            asked = {"messages": [{"role": "user", "content": question}], "max_tokens": 16}
            own, base = (
                client.chat.completions.create(model=model, temperature=0, **asked)
                .choices[0]
                .message.content
                for model in (server.model, "base")
            )
            assert own.isdigit() and own in question and not base.isdigit()
    assert server.engine == "vllm"
    exported = flash("export", folder / "run", "--to", folder / "merged", "--merge", "--json")
    assert json.loads(exported)["quantization"] == name

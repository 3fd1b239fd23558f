"""The benchmarks need a GPU, so what they build and plan is checked here at a tiny size."""

import json

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import chart, compare, kernel_times, learning, random_model, smaller_card, sweep
from benchmarks.watch import Watched
from benchmarks.workloads import TASKS, link_as_copy
from flash.backends.colocated import ColocatedBackend
from flash.backends.embedded.__main__ import work
from flash.config import cache_root
from flash.config.load import load_config
from flash.hardware.facts import Machine
from flash.hardware.gpus import find_gpu
from flash.launch.planning import make_job
from flash.models.adapted import load_base
from flash.models.quantized.cache import weight_files
from flash.models.quantized.convert import convert
from flash.models.quantized.scheme import OWN_SCHEMES
from flash.rollouts.feed import RolloutFeed
from flash.trainer.learner import Learner
from tests import tiny

TINY = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def write_tiny(shape, folder, scheme=None):
    family, sizes = random_model.SHAPES[shape]
    if text := sizes.get("text_config"):
        few = {"layer_types": text["layer_types"][:4], "linear_num_value_heads": 16}
        tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
        sizes = sizes | {"text_config": text | TINY | few, "vision_config": tower}
    else:
        sizes = sizes | TINY | HEADS
    random_model.write(random_model.skeleton(family, sizes), folder, scheme)
    tiny.save_tokenizer(folder)
    return folder


def stored(folder):
    return {name: one for path in weight_files(folder) for name, one in load_file(path).items()}


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [("dense-8b", 8_190_735_360), ("dense-14b", 14_768_307_200), ("dense-32b", 32_762_123_264)],
)
def test_a_shape_has_as_many_parameters_as_qwen3(shape, parameters):
    assert random_model.skeleton(*random_model.SHAPES[shape]).num_parameters() == parameters


@pytest.mark.parametrize("shape", ["dense-1.7b", "dense-8b", "hybrid-4b", "moe-3b"])
def test_a_random_model_is_saved_as_transformers_would_and_never_ends(shape, tmp_path):
    folder = write_tiny(shape, tmp_path / "model")
    model = load_base(folder, torch.bfloat16, False)
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(stored(folder), stored(tmp_path / "again"), rtol=0, atol=0)
    logits = model(torch.tensor([[1, 40, 2, 1, *range(50, 70)]])).logits[0, 3:]
    assert logits.float().log_softmax(-1)[:, random_model.END_TOKEN].max() < -50


def test_a_shape_written_in_4_bits_equals_the_converted_copy(tmp_path):
    scheme, copy = OWN_SCHEMES["4bit"], tmp_path / "copy"
    copy.mkdir()
    convert(write_tiny("dense-8b", tmp_path / "plain"), scheme, copy)
    folder = write_tiny("dense-8b", tmp_path / "4bit", scheme)
    torch.testing.assert_close(stored(folder), stored(copy), rtol=0, atol=0)
    ours, its = (json.loads((one / "config.json").read_bytes()) for one in (folder, copy))
    assert ours == its


def test_a_smaller_card_gets_its_own_plan_and_a_4_bit_shape_is_not_copied(project):
    folder = write_tiny("dense-8b", project / "4bit", OWN_SCHEMES["4bit"])
    link_as_copy(str(folder), cache_root())
    loaded = load_config("grpo", None, [f"model={folder}", "quantization=4bit"])
    planned = smaller_card.plan_for("rtx4080", Machine(find_gpu("h100")), loaded, project)
    job = make_job(planned, project)
    assert job.model_folder.resolve() == folder
    assert job.plan.memory.capacity == 16_376 << 20
    share = float(job.overrides[-1].partition("gpu_memory_utilization=")[2])
    assert share == pytest.approx(job.plan["gpu_memory_utilization"] * 16_376 / 81_559, abs=1e-6)


def test_a_side_gets_only_the_tasks_that_it_can_do_and_only_flash_gets_settings():
    words = "rows.jsonl lora.rank=8 --tasks hybrid sft-4b --sides flash-unmerged trl --trl-python p"
    found = compare.runs(compare.read_options(words.split()))
    assert [(name, label, task.settings) for name, label, _, task in found] == [
        ("hybrid", "flash-unmerged lora.rank=8", ("engine.merge_adapter=false", "lora.rank=8")),
        ("sft-4b", "trl", ()),
    ]


def test_the_figures_leave_out_the_warm_up():
    steps = [{"step_seconds": seconds, "tokens": 600} for seconds in (9, 8, 7, 2, 3, 3)]
    found = compare.figures(Watched(steps, seen_at=[9, 17, 24, 26, 29, 32]), TASKS["1.7b"])
    assert (found["step_seconds"], found["tokens_a_second"]) == (3, 200)
    assert found["seconds_a_sample"] == 8 / (3 * 128)


def test_kernels_that_run_at_once_keep_the_gpu_busy_once():
    times = [(4, 1, "rms_norm"), (0, 3, "nvjet_tst"), (1, 1, "flash_fwd_cutlass"), (2, 1.5, "gemv")]
    found = kernel_times.summary(map(kernel_times.Kernel._make, times))
    assert found["busy_seconds"] == 4.5 and found["longest"][0] == [3, "nvjet_tst"]
    assert [found[kind] for kind in kernel_times.KINDS] == [0, 3.5, 0, 1]


@pytest.mark.parametrize(("run_ahead", "profiled"), [(0, 4), (2, 2)])
def test_the_profile_is_of_the_last_step_with_a_full_load(
    make_job, monkeypatch, run_ahead, profiled
):
    job = make_job("train.steps=4", f"rollout.run_ahead={run_ahead}")

    def recorded(phase):
        return phase(), len(job.run.metrics("train")) + 1

    monkeypatch.setattr(kernel_times, "recorded", recorded)
    monkeypatch.setattr("flash.backends.verl.child.__main__.work", work)
    for owner, name in (RolloutFeed, "for_step"), (Learner, "update"), (ColocatedBackend, "_sync"):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # To be put back afterwards.

    assert kernel_times.profile_last_step(job) == {"generate": profiled, "update": profiled}


def test_a_curve_places_each_evaluation_by_its_start_and_the_samples_before_it():
    phases = [(110, "loading vLLM"), (130, "evaluating"), (134, "training"), (190, "evaluating")]
    events = [{"event": "phase", "time": at, "message": name} for at, name in phases]
    events += [{"event": "warning", "time": 191}, {"event": "outcome", "time": 196}]
    steps = [{"step": n, "loss": 0, "completions": 8 * n, "step_seconds": 28} for n in (1, 2)]
    lines = [{"step": 0, "eval_reward": 0.4}, *steps, {"step": 2, "eval_reward": 0.5}]

    found = learning.figures(lines, events, 100, 100)

    assert (found["start_seconds"], found["evaluation_share"]) == (30, 0.1)
    assert [list(point.values()) for point in found["curve"]] == [[0, 0, 30, 0.4], [2, 24, 90, 0.5]]


@pytest.mark.parametrize(("delay", "spent"), [(1, [31, 5, 64]), (50, [60, 10, 30])])
def test_a_sweeps_time_is_counted_once_however_its_runs_overlap(delay, spent):
    def events(start):
        phases = [(0, "loading vLLM"), (8, "evaluating"), (10, "training"), (40, "evaluating")]
        marks = [{"event": "phase", "time": start + at, "message": name} for at, name in phases]
        return [*marks, {"event": "outcome", "time": start + 43}]

    assert list(sweep.time_spent([events(102), events(102 + delay)], 100, 200).values()) == spent


def test_the_chart_has_a_panel_only_where_one_host_timed_several_trainers():
    step = {"step_seconds": 2.0}
    rewards_only = {"gpu": "NVIDIA H100", "small": {"flash": step, "trl": {"rewards": [0.2]}}}
    timed = {"gpu": "NVIDIA H200", "small": {"flash": step, "trl": {"step_seconds": 5.0}}}
    drawn = chart.draw(rewards_only, timed)
    assert "(H200)" in drawn and "(H100)" not in drawn
    assert drawn.count("2.00 s") == drawn.count("5.00 s") == 1

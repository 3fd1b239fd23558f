import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flash.config.documents import parse_value
from flash.config.schema import EngineConfig
from flash.errors import InputError
from flash.hardware.facts import Machine
from flash.hardware.gpus import CATALOGUE, find_gpu
from flash.plan.embedded import plan_embedded
from flash.plan.facts import Workload
from flash.plan.verl import plan_verl
from flash.units import GIB
from tests.shapes import CONFIGS, shape_and_adapter


def plan(model="small", gpu="h100", gpus=1, prompts=16, group=8, completion=256, rank=16, **more):
    shape, adapter = shape_and_adapter(model)
    machine = Machine(find_gpu(gpu), gpus, more.pop("cpus", 16))
    machine = replace(machine, has_flashinfer=more.pop("has_flashinfer", True))
    size, has_images = adapter.parameters * rank // 16, more.pop("has_images", False)
    teacher = shape_and_adapter(more.pop("teacher"))[0] if "teacher" in more else None
    load = Workload(
        prompts, group, more.pop("prompt", 256), completion, rank, size, has_images, teacher
    )
    load = replace(load, **more.pop("work", {}))
    return plan_verl(shape, load, machine, EngineConfig(**more))


@pytest.mark.parametrize(
    "name, parameters, attention_layers, experts",
    [
        ("dense-4b", 4_022_468_096, 36, 0),
        ("hybrid-4b", 4_205_751_296, 8, 0),
        ("hybrid-moe-35b", 34_660_610_688, 10, 256),
    ],
)
def test_shapes_are_read_from_the_config(name, parameters, attention_layers, experts):
    shape, _ = shape_and_adapter(name)
    assert (shape.parameters, shape.attention_layers) == (parameters, attention_layers)
    assert shape.experts == experts


def test_a_groups_prompt_is_cached_once_where_memory_is_short():
    def both(*arguments, **more):
        work = ({"groups_share_prompts": on, "trains_by_group": True} for on in (False, True))
        return [plan(*arguments, **more, work=one) for one in work]

    apart, shared = both("dense-4b", prompt=4096)
    assert apart["engine_mode"] == "sleep" and apart["max_num_seqs"] < 128
    assert shared["overlap_update"] and shared["max_num_seqs"] == 128
    assert "shares its prompt" in shared.settings["kv_cache_memory_bytes"].reason
    for apart, shared in (
        both(),  # There is room for as many held-out rows.
        both("dense-4b", prompt=4096, prefix_caching=False),
        both("hybrid-4b", prompt=16_384),
    ):
        assert shared.settings == apart.settings


def test_a_packed_hybrids_short_step_is_one_pass_and_a_padded_ones_keeps_more():
    work = {"prompts": 4, "prompt": 253, "completion": 128, "work": {"mean_prompt_tokens": 90}}
    packed, dense = plan("hybrid-4b", **work), plan("dense-4b", **work)
    assert packed["micro_batch_tokens"] == dense["micro_batch_tokens"]
    assert plan("hybrid-4b", packing=False, **work)["micro_batch_tokens"] < 4500
    # The bytes that its 24 and 8 layers were counted to keep, with 1.5 slots for each token.
    kept = 24 * 312_907 + 8 * 135_129
    assert packed.memory.parts["activations"] > kept * packed["micro_batch_tokens"]


def test_a_nested_text_config_is_read_and_only_its_layers_are_adapted():
    (text, text_adapter), (whole, adapter) = map(
        shape_and_adapter, ["hybrid-4b", "hybrid-4b-vision"]
    )
    assert whole.has_vision and whole.parameters > text.parameters
    assert (whole.attention_layers, whole.kv_heads) == (8, 4)
    assert adapter.parameters == text_adapter.parameters


@pytest.mark.parametrize(
    "sequences, slots", [(1, 16), (4, 16), (16, 16), (32, 32), (64, 64), (512, 512)]
)
def test_slots_follow_the_step(sequences, slots):
    assert plan(prompts=sequences, group=1)["max_num_seqs"] == slots


@pytest.mark.parametrize(
    "work, slots",
    [
        ({"held_out_rows": 50}, 128),
        ({"held_out_rows": 300}, 300),
        ({"held_out_rows": 5000}, 384),
        ({"runs_ahead": True}, 256),
    ],
)
def test_evaluating_and_running_ahead_get_more_slots_and_no_more_cache(work, slots):
    plain, wider = plan(), plan(work=work)

    assert wider["max_num_seqs"] == slots
    assert wider["kv_cache_memory_bytes"] == plain["kv_cache_memory_bytes"]
    assert plan(work=work, max_num_seqs=64)["max_num_seqs"] == 64


@pytest.mark.parametrize("model", ["dense-4b", "hybrid-4b"])
@pytest.mark.parametrize("gpu", ["rtx4090", "l40s", "h100"])
def test_an_evaluations_slots_cost_a_step_next_to_nothing(model, gpu):
    plain, wider = (plan(model, gpu, work={"held_out_rows": rows}) for rows in (0, 1000))

    assert wider.memory.peak <= wider.memory.budget
    assert wider["max_num_seqs"] >= plain["max_num_seqs"]
    assert wider["micro_batch_tokens"] >= 0.89 * plain["micro_batch_tokens"]
    assert wider["engine_mode"] == plain["engine_mode"]


@pytest.mark.parametrize(
    "options, stride",
    [
        ({}, 8),
        ({"model": "dense-8b"}, 1),
        ({"merge_adapter": False}, 8),
        ({"merge_adapter": False, "lora_kernels": "vllm"}, 1),
        ({"lora_kernels": "vllm"}, 8),
        ({"gpus": 2}, 8),
        ({"gpus": 2, "in_process_engine": False}, 1),
        ({"gpus": 2, "shard_trainer": True}, 1),
        ({"model": "dense-8b", "decode_stride": 4}, 4),
    ],
)
def test_only_a_small_model_without_vllms_lora_decodes_in_strides(options, stride):
    assert plan(**options)["decode_stride"] == stride


@pytest.mark.parametrize("prompts, group", [(0, 8), (-1, 8), (-2, -8)])
def test_an_empty_step_is_an_error(prompts, group):
    with pytest.raises(InputError, match="empty"):
        plan(prompts=prompts, group=group)


def test_slots_go_lower_only_with_a_reason():
    shared = plan(gpus=4).settings["max_num_seqs"]
    assert shared.value == 32 and "4 replicas" in shared.reason
    tight = plan("dense-4b", "rtx4090", completion=8192).settings["max_num_seqs"]
    assert tight.value < 128 and f"RTX 4090 holds only {tight.value}" in tight.reason


def test_the_cache_is_sized_in_bytes_for_the_step():
    per_token = 36 * 2 * 8 * 128 * 2
    spare_block = 16
    assert plan("dense-4b")["kv_cache_memory_bytes"] == (128 * 512 + spare_block) * per_token


def test_fp8_is_chosen_only_where_it_buys_much_time():
    assert plan("dense-4b")["kv_cache_dtype"] == "auto"
    assert plan("dense-4b", completion=1024, prompts=48)["kv_cache_dtype"] == "auto"
    roomier = plan("dense-4b", completion=8192)
    exact = plan("dense-4b", completion=8192, kv_cache_dtype="auto")
    assert roomier["kv_cache_dtype"] == "fp8"
    assert "times as long" in roomier.settings["kv_cache_dtype"].reason
    assert roomier["max_num_seqs"] > exact["max_num_seqs"]


def test_reasons_stay_true():
    spared = plan("dense-4b", "rtx4090", prompts=1, group=2, completion=20_480, share_weights=False)
    assert (
        spared["offload_trainer"] and "too little time" in spared.settings["kv_cache_dtype"].reason
    )
    overruled = plan(gpu="rtx3090", enforce_eager=False)
    assert "against the rule" in overruled.settings["enforce_eager"].reason


def test_memory_is_found_step_by_step_as_the_card_gets_tighter():
    roomy = plan("dense-4b", prompts=8, completion=1024)
    assert (roomy["engine_mode"], roomy["gradient_checkpointing"]) == ("resident", False)
    two_copies_do_not_fit = plan("dense-8b", "rtx4090", prompts=2)
    assert two_copies_do_not_fit["engine_mode"] == "sleep"
    assert two_copies_do_not_fit["share_weights"] and not two_copies_do_not_fit["offload_trainer"]
    assert "trainer_weights" not in two_copies_do_not_fit.memory.parts
    assert two_copies_do_not_fit.host_memory.parts["unmerged_weights"] > 16e9
    under_ray = plan("dense-8b", "rtx4090", prompts=2, single_process=False)
    assert under_ray["offload_trainer"] and not under_ray["share_weights"]
    one_copy_does_not_fit = plan("dense-70b", gpus=8)
    assert one_copy_does_not_fit["tensor_parallel_size"] > 1
    assert one_copy_does_not_fit["shard_trainer"]


def test_a_local_teacher_is_budgeted_on_the_same_card():
    alone, taught = plan("dense-4b"), plan("dense-4b", teacher="dense-8b")
    assert taught.memory.parts["teacher_weights"] == 2 * shape_and_adapter("dense-8b")[0].parameters
    assert taught["micro_batch_tokens"] < alone["micro_batch_tokens"]
    with pytest.raises(InputError, match=r"and the teacher dense-70b.*\n.*behind teacher\.url"):
        plan("dense-4b", teacher="dense-70b")


def test_sft_plans_no_engine():
    planned = plan("dense-8b", "rtx4090", group=1, prompt=2048, completion=0, engine_mode="sleep")
    assert "max_num_seqs" not in planned.settings and "kv_cache" not in planned.memory.parts
    assert planned["gradient_checkpointing"] and planned["micro_batch_tokens"] >= 2048
    assert plan("dense-70b", gpus=4, group=1, completion=0)["shard_trainer"]
    long = {"group": 1, "prompt": 32_768, "completion": 0}
    offloaded = plan("dense-8b", "rtx4090", **long)
    assert offloaded["offload_activations"] and not planned["offload_activations"]
    assert offloaded.host_memory.parts["offloaded_activations"] == 32_768 * 32 * 2 * 4096
    with pytest.raises(InputError, match=r"engine\.offload_activations=null.*max_tokens=8192"):
        plan("dense-8b", "rtx4090", **long, offload_activations=False)


def test_hardware_rules():
    assert plan(gpu="rtx3090")["enforce_eager"] and not plan(gpu="rtx4090")["enforce_eager"]
    assert plan(gpu="b200")["attention_backend"] == "auto"
    assert plan(gpu="rtx5090", has_flashinfer=False)["attention_backend"] == "auto"
    assert plan("hybrid-4b-vision", "b200")["vision_attention_backend"] == "TORCH_SDPA"
    assert plan("hybrid-4b-vision")["packing"] and not plan("hybrid-4b")["merge_adapter"]
    assert [plan(rank=rank)["max_lora_rank"] for rank in (1, 4, 16, 24, 300)] == [1, 8, 16, 32, 320]
    assert plan(prompts=3, group=3)["agent_loop_workers"] == 3
    assert plan(has_images=True)["agent_loop_workers"] == 4
    assert [plan(cpus=cpus)["ray_cpus"] for cpus in (2, 12)] == [4, 12]


@pytest.mark.parametrize(
    "arguments, reason",
    [
        ({"gpu": "a100", "kv_cache_dtype": "fp8"}, "compute capability 8.9"),
        ({"model": "hybrid-4b", "kv_cache_dtype": "fp8", "engine_mode": "sleep"}, "waking"),
        ({"model": "hybrid-moe-35b", "gpu": "b200", "engine_mode": "sleep"}, "hangs on waking"),
        ({"in_process_engine": False}, "single_process=false"),
        ({"gpus": 2, "shard_trainer": True, "in_process_engine": True}, "whole weights"),
        ({"gpus": 2, "in_process_engine": False, "lora_kernels": "flash"}, "another process"),
        ({"gpu": "l40s", "fused_decoding": True}, "written for Hopper"),
        ({"model": "dense-70b", "gpus": 8, "merge_adapter": True}, "engine.merge_adapter"),
        ({"gpus": 2, "tensor_parallel_size": 2}, "9 attention heads"),
        ({"agent_loop_workers": 3}, "must divide"),
        ({"max_model_len": 500}, "512 tokens"),
        ({"gpu_memory_utilization": 1}, "engine.gpu_memory_utilization=null"),
        ({"max_lora_rank": 8}, "rank is 16"),
        ({"kv_cache_memory_bytes": 1000}, "engine.kv_cache_memory_bytes=null"),
        ({"model": "hybrid-4b", "completion": 65_536}, "rollout.max_completion_tokens=65280"),
    ],
)
def test_what_cannot_work_is_refused(arguments, reason):
    with pytest.raises(InputError, match=reason):
        plan(**arguments)


def test_every_setting_can_be_pinned_and_the_estimate_follows():
    derived = plan("dense-4b")
    for name, setting in derived.settings.items():
        pinned = plan("dense-4b", **{name: setting.value}).settings[name]
        assert (pinned.value, pinned.reason) == (setting.value, f"pinned by engine.{name}")
    assert (
        plan("dense-4b", max_num_seqs=64)["kv_cache_memory_bytes"]
        < 0.51 * (derived["kv_cache_memory_bytes"])
    )


def test_memory_held_by_others_is_not_planned_with():
    shape, adapter = shape_and_adapter("dense-4b")
    load = Workload(8, 8, 256, 1024, 16, adapter.parameters)
    busy = Machine(replace(CATALOGUE["h100"], used_bytes=56 * GIB))
    assert plan_verl(shape, load, busy, EngineConfig()).memory.peak < 24 * GIB


CASES = st.fixed_dictionaries(
    {
        "model": st.sampled_from(sorted(CONFIGS)),
        "gpu": st.sampled_from(sorted(CATALOGUE.keys() - {"t4"})),
        "gpus": st.sampled_from([1, 1, 2, 3, 8]),
        "prompts": st.integers(1, 96),
        "group": st.integers(2, 16),
        "completion": st.sampled_from([1, 100, 1024, 8192, 60_000]),
        "rank": st.integers(1, 128),
        "work": st.fixed_dictionaries({"groups_share_prompts": st.booleans()}),
    }
)
ARGUMENT_FOR_KEY = {
    "rollout.max_completion_tokens": "completion",
    "worker.gpu": "gpu",
    "worker.gpus": "gpus",
}


@settings(max_examples=150)
@given(CASES)
def test_a_plan_keeps_every_rule_or_is_refused_with_changes_that_fit(case):
    try:
        planned = plan(**case)
    except InputError as refusal:
        _, found, fixes = str(refusal).partition("These fit: ")
        assert found
        needed, present = map(float, re.findall(r"(?:about|has) ([\d.]+) GiB", str(refusal)))
        assert needed > present
        for fix in fixes.split(", or "):
            changes = re.findall(r"([\w.]+)=([\w-]+)", fix)
            assert plan(**case | {ARGUMENT_FOR_KEY[k]: parse_value(v) for k, v in changes})
        return
    shape, sequences = shape_and_adapter(case["model"])[0], case["prompts"] * case["group"]
    share = 0.955 if planned["offload_activations"] else 0.95
    assert planned.memory.peak <= share * planned.gpu.memory_bytes
    assert 0 < planned["gpu_memory_utilization"] <= 0.96
    assert 1 <= planned["max_num_seqs"] <= max(16, sequences)
    assert planned["micro_batch_tokens"] >= planned["max_model_len"] == 256 + case["completion"]
    assert sequences % planned["agent_loop_workers"] == 0 and planned["agent_loop_workers"] <= 8
    assert case["gpus"] % planned["tensor_parallel_size"] == 0
    assert all(setting.reason for setting in planned.settings.values())
    if planned["share_weights"]:
        assert planned["engine_mode"] == "sleep" and not planned["offload_trainer"]
        assert case["gpus"] == 1 and not (shape.is_hybrid or shape.experts)
    assert planned["gradient_checkpointing"] or not planned["offload_activations"]
    uses_fp8 = planned["kv_cache_dtype"] == "fp8"
    assert not uses_fp8 or planned.gpu.capability >= (8, 9)
    if shape.is_hybrid and (uses_fp8 or shape.experts):
        assert planned["engine_mode"] == "resident"


def test_the_embedded_plan_follows_the_machine():
    shape, adapter = shape_and_adapter("dense-4b")
    load = Workload(4, 8, 256, 256, 16, adapter.parameters)

    def on(machine):
        planned = plan_embedded(shape, load, machine, EngineConfig())
        return planned["device"], planned["dtype"]

    assert on(Machine(None)) == ("cpu", "float32")
    assert on(Machine(None, has_mps=True)) == ("mps", "float32")
    assert on(Machine(CATALOGUE["l4"])) == ("cuda", "bfloat16")
    with pytest.raises(InputError, match=r"These fit: engine\.dtype=bfloat16"):
        on(Machine(None, memory_bytes=16 * GIB))


@pytest.mark.parametrize(
    "name, key",
    [
        ("4090", "rtx4090"),
        ("RTX-3090", "rtx3090"),
        ("Tesla T4", "t4"),
        ("RTX 3060 12GB", "rtx3060"),
        ("NVIDIA GeForce RTX 4080", "rtx4080"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("a100-80gb", "a100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
    ],
)
def test_cards_are_found_by_their_common_names(name, key):
    assert find_gpu(name).key == key


@pytest.mark.parametrize(
    "arguments, why_not",
    [
        ({}, None),
        ({"model": "small"}, "so small a model"),
        ({"gpus": 2}, "without Ray"),
        ({"engine_mode": "sleep"}, "take turns"),
        ({"work": {}}, "only GRPO"),
    ],
)
def test_the_update_overlaps_decoding_only_where_it_can(arguments, why_not):
    arguments = {"model": "dense-4b", "work": {"trains_by_group": True}} | arguments
    setting = plan(**arguments).settings["overlap_update"]

    assert setting.value == (why_not is None) and (why_not or "") in setting.reason
    if why_not in (None, "so small a model"):
        on, off = (plan(**arguments, overlap_update=pin) for pin in (True, False))
        assert on.memory.budget >= on.memory.update == sum(on.memory.parts.values())
        assert off.memory.update < sum(off.memory.parts.values())
    else:
        with pytest.raises(InputError, match=why_not):
            plan(**arguments, overlap_update=True)

"""Plans a run on verl: picks a layout, and says why."""

from dataclasses import replace
from math import ceil
from typing import Any

from flash.config.schema import EngineConfig
from flash.errors import InputError
from flash.hardware.facts import Machine, MeasuredMachine
from flash.hardware.gpus import why_no_verl
from flash.models.facts import ModelShape
from flash.plan import rules
from flash.plan.facts import Workload
from flash.plan.footprint import Layout
from flash.plan.layouts import Problem
from flash.plan.refusals import check_flashinfer_pin, check_verl_pins, check_workload, does_not_fit
from flash.plan.settings import Plan, Setting, finished, relevant_pins
from flash.plan.timing import step_seconds
from flash.units import gib

FP8_LEAST_GAIN = 1.5
# The estimate of time is rough, and an engine that stays awake spares the host.
SLEEP_LEAST_GAIN = 1.02


def plan_verl(model: ModelShape, load: Workload, machine: Machine, pins: EngineConfig) -> Plan:
    gpu = machine.gpu
    assert gpu is not None
    if reason := why_no_verl(gpu):
        raise InputError(reason)
    pins = relevant_pins(pins, load.generates)
    workers = rules.agent_loop_workers(load, machine)
    # A machine elsewhere has only the default for its memory.
    is_known = isinstance(machine, MeasuredMachine) or machine.memory_bytes != Machine.memory_bytes
    host_bytes = machine.memory_bytes if is_known else None
    problem = Problem(
        model, load, gpu, machine.gpus, pins, machine.nodes, host_bytes, workers.value
    )
    check_workload(model, load, pins)
    check_verl_pins(problem)
    check_flashinfer_pin(machine, pins)
    plan = _fastest(problem, machine)
    if plan is None:
        raise does_not_fit(problem)
    return _without_idle_fp8(plan, problem, machine) if pins.kv_cache_dtype is None else plan


def _fastest(problem: Problem, machine: Machine) -> Plan | None:
    def seconds(plan: Plan) -> float:
        handicap = SLEEP_LEAST_GAIN if plan.engine.sleeps else 1
        return handicap * step_seconds(problem.model, problem.load, plan)

    layouts = problem.candidates()
    best = _best_for_a_larger_host(problem) if layouts else None
    plans = [_plan(problem, layout, machine, best) for layout in layouts]
    return min(plans, key=seconds, default=None)


def _without_idle_fp8(plan: Plan, problem: Problem, machine: Machine) -> Plan:
    """An fp8 cache moves the sampler away from the trainer, so it must buy much time."""
    exact = replace(problem, pins=problem.pins.model_copy(update={"kv_cache_dtype": "auto"}))
    if not plan.engine.has_fp8_cache or (other := _fastest(exact, machine)) is None:
        return plan
    fast, slow = (step_seconds(problem.model, problem.load, one) for one in (plan, other))
    if slow >= FP8_LEAST_GAIN * fast:
        setting = Setting(
            "fp8", f"a step with bfloat16 would take about {slow / fast:.1f} times as long"
        )
    else:
        plan, setting = other, Setting("auto", "fp8 would save too little time for its error")
    return replace(plan, settings=plan.settings | {"kv_cache_dtype": setting})


def _plan(problem: Problem, layout: Layout, machine: Machine, best: Layout | None) -> Plan:
    model, load, gpu, pins = problem.model, problem.load, problem.gpu, problem.pins
    for_the_host = _limited_by_the_host(problem, layout, best)
    layout = problem.with_spare_prompts(problem.with_extra_slots(problem.with_overlap(layout)))
    settings: dict[str, Setting[Any]] = {
        "max_num_seqs": _max_num_seqs(problem, layout),
        "max_model_len": rules.max_model_len(load),
        "kv_cache_dtype": _kv_cache_dtype(problem, layout),
        "kv_cache_memory_bytes": _kv_cache_memory_bytes(problem, layout),
        "gpu_memory_utilization": _gpu_memory_utilization(problem, layout),
        "engine_mode": _engine_mode(problem, layout),
        "share_weights": _share_weights(problem, layout),
        "offload_trainer": _offload_trainer(layout),
        "tensor_parallel_size": _tensor_parallel_size(layout),
        "shard_trainer": _shard_trainer(layout),
        "micro_batch_tokens": _micro_batch_tokens(problem, layout),
        "gradient_checkpointing": rules.gradient_checkpointing(layout.checkpointing),
        "offload_activations": _offload_activations(layout),
        "packing": rules.packing(model),
        "fused_layers": Setting(True, "they make fewer trips through memory, and keep less"),
        "single_process": rules.single_process(machine.gpus),
        "overlap_update": _overlap_update(problem, layout),
        "in_process_engine": problem.in_process(layout),
        "merge_adapter": problem.merging(layout),
        "lora_kernels": rules.lora_kernels(problem.is_in_process(layout)),
        "fused_decoding": rules.fused_decoding(gpu),
        "max_lora_rank": rules.max_lora_rank(load),
        "enforce_eager": rules.enforce_eager(gpu),
        "attention_backend": rules.attention_backend(gpu, machine, layout.fp8),
        "prefix_caching": rules.prefix_caching(model),
        "agent_loop_workers": rules.agent_loop_workers(load, machine),
        "ray_cpus": rules.ray_cpus(machine),
    }
    can_stride = problem.merges(layout) or problem.has_lora_buffers(layout)
    settings["decode_stride"] = rules.decode_stride(model, load, can_stride)
    if model.has_vision:
        settings["vision_attention_backend"] = rules.vision_attention_backend(gpu)
    settings = finished(settings | for_the_host, pins, load.generates)
    estimate, on_host = problem.estimate(layout), problem.host_estimate(layout)
    return Plan("verl", gpu, machine.gpus, settings, estimate, load.images_per_prompt, on_host)


def _best_for_a_larger_host(problem: Problem) -> Layout | None:
    """None if this host holds it too."""
    if problem.host_bytes is None:
        return None
    best = replace(problem, host_bytes=None).solve()
    return None if best is None or problem.host_estimate(best).fits else best


def _limited_by_the_host(
    problem: Problem, layout: Layout, best: Layout | None
) -> dict[str, Setting[Any]]:
    """The true reasons for what a larger host would have had on."""
    if best is None or problem.host_bytes is None:
        return {}
    reason = (
        f"a better layout needs about {gib(problem.host_estimate(best).peak)} of host memory, and "
        f"this machine has {gib(problem.host_bytes)}"
    )
    given_up = (
        ("engine_mode", "resident", best.sleep and not layout.sleep),
        ("offload_trainer", False, best.offload and not layout.offload),
        ("shard_trainer", False, best.shard and not layout.shard),
    )
    return {name: Setting(value, reason) for name, value, is_given_up in given_up if is_given_up}


def _max_num_seqs(problem: Problem, layout: Layout) -> Setting[int]:
    replicas, pins = problem.gpus // layout.tensor_parallel, problem.pins
    wanted = rules.max_num_seqs(problem.load, replicas)
    if layout.slots > wanted.value:
        return Setting(layout.slots, rules.most_useful_slots(problem.load, replicas).reason)
    is_capped = pins.kv_cache_memory_bytes or pins.gpu_memory_utilization
    holder = "the pinned engine memory" if is_capped else f"the {problem.gpu.name}"
    return rules.lowered(wanted, layout.slots, holder, problem.load)


def _kv_cache_dtype(problem: Problem, layout: Layout) -> Setting[str]:
    if layout.fp8:
        return Setting("fp8", "a bfloat16 cache does not fit")
    exact = "the model's own bfloat16 matches the trainer best, and fp8 would buy no room"
    return Setting("auto", rules.why_no_fp8(problem.gpu) or exact)


def _kv_cache_memory_bytes(problem: Problem, layout: Layout) -> Setting[int]:
    size, sequences = problem.kv_bytes(layout), problem.cached_sequences(layout)
    reason = f"{gib(size)} holds {sequences} sequences of {problem.load.sequence_tokens:,} tokens"
    reason += ", since a group shares its prompt" * (problem.cached_prompts(layout) < sequences)
    return Setting(size, reason + ", and each slot's recurrent state" * problem.model.is_hybrid)


def _gpu_memory_utilization(problem: Problem, layout: Layout) -> Setting[float]:
    size = problem.engine_bytes(layout)
    share = ceil(100 * size / problem.gpu.memory_bytes) / 100
    return Setting(share, f"the engine's weights, cache and workspace take about {gib(size)}")


def _engine_mode(problem: Problem, layout: Layout) -> Setting[str]:
    if layout.sleep:
        return Setting("sleep", "the update and the engine's cache need the same memory in turn")
    fits = "engine and trainer fit side by side, which saves waking the engine every step"
    return Setting("resident", rules.why_no_sleep(problem.model, layout.fp8) or fits)


def _share_weights(problem: Problem, layout: Layout) -> Setting[bool]:
    if layout.share:
        return Setting(True, "a second copy of the base would crowd out the cache or the update")
    return Setting(False, problem.why_no_sharing or "one copy for both would be no faster")


def _offload_activations(layout: Layout) -> Setting[bool]:
    if layout.offload_activations:
        return Setting(True, "even one activation for each layer leaves no room for a sequence")
    return Setting(False, "the GPU holds what the backward pass needs")


def _overlap_update(problem: Problem, layout: Layout) -> Setting[bool]:
    if (wanted := problem.overlapping(layout)).value and not layout.overlap:
        return Setting(False, "there is no room for a pass beside the engine's workspace")
    return wanted


def _offload_trainer(layout: Layout) -> Setting[bool]:
    if layout.offload:
        return Setting(True, "generation needs the room that the trainer's weights take")
    return Setting(False, "the trainer's weights can stay on the GPU")


def _tensor_parallel_size(layout: Layout) -> Setting[int]:
    if layout.tensor_parallel > 1:
        return Setting(layout.tensor_parallel, "fewer GPUs for an engine would hold too little")
    return Setting(1, "an engine fits on one GPU")


def _shard_trainer(layout: Layout) -> Setting[bool]:
    if layout.shard:
        return Setting(True, "a whole copy of the trainer's weights on each GPU takes too much")
    return Setting(False, "each GPU has room for the trainer's whole weights")


def _micro_batch_tokens(problem: Problem, layout: Layout) -> Setting[int]:
    if layout.micro_batch_tokens < problem.useful_micro_batch():
        return Setting(layout.micro_batch_tokens, "the most that the remaining memory holds")
    return Setting(layout.micro_batch_tokens, "a larger pass would be no faster")

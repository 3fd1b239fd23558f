"""What the planner refuses: pins that break a rule, and work that cannot fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from math import ceil
from typing import Any

from flash.config.schema import EngineConfig
from flash.errors import InputError, KeyRefused
from flash.hardware.facts import Machine
from flash.hardware.gpus import CATALOGUE, why_no_verl
from flash.models.facts import ModelShape
from flash.models.quantized.scheme import OWN_SCHEMES
from flash.plan import memory, rules
from flash.plan.facts import Workload
from flash.plan.layouts import Problem
from flash.units import GIB, gib, gib_apart

FEWEST_SUGGESTED_TOKENS = 64


def check_workload(model: ModelShape, load: Workload, pins: EngineConfig) -> None:
    """What holds on either backend."""
    tokens, context = load.sequence_tokens, model.context_length
    if context and tokens > context and not load.generates:
        raise KeyRefused(
            "train.max_tokens",
            f"the longest row ({tokens:,} tokens) exceeds {model.name}'s context of {context:,}. "
            f"Set train.max_tokens={context}.",
        )
    if context and tokens > context:
        room = context - load.prompt_tokens
        fix = f"Set rollout.max_completion_tokens={room}, or lower" if room > 0 else "Lower"
        raise KeyRefused(
            "rollout.max_completion_tokens",
            f"the longest prompt ({load.prompt_tokens:,} tokens) and a completion "
            f"({load.completion_tokens:,}) exceed {model.name}'s context of {context:,}. "
            f"{fix} rollout.max_prompt_tokens.",
        )
    too_short = f"the longest sequence can take {tokens:,} tokens"
    if pins.max_model_len and pins.max_model_len < tokens:
        raise _bad_pin(pins, "max_model_len", too_short)
    if pins.max_model_len and context and pins.max_model_len > context:
        raise _bad_pin(pins, "max_model_len", f"{model.name}'s context is {context:,} tokens")
    if pins.max_model_len and tokens <= (model.short_context or 0) < pins.max_model_len:
        reason = f"past {model.short_context:,} tokens, vLLM would use other rotary frequencies"
        raise _bad_pin(pins, "max_model_len", reason)
    if pins.micro_batch_tokens and pins.micro_batch_tokens < tokens:
        raise _bad_pin(pins, "micro_batch_tokens", too_short)
    if pins.micro_batch_tokens and pins.micro_batch_tokens < load.smallest_pass:
        reason = f"a pair shares a pass, and can take {load.smallest_pass:,} tokens"
        raise _bad_pin(pins, "micro_batch_tokens", reason)
    if pins.packing and not model.packable:
        raise _bad_pin(pins, "packing", rules.packing(model).reason)
    if pins.agent_loop_workers and load.sequences_per_step % pins.agent_loop_workers:
        reason = f"it must divide a step's {load.sequences_per_step} sequences"
        raise _bad_pin(pins, "agent_loop_workers", reason)


def check_verl_pins(problem: Problem) -> None:
    model, gpus, pins = problem.model, problem.gpus, problem.pins
    uses_fp8 = pins.kv_cache_dtype == "fp8"
    if uses_fp8 and (reason := rules.why_no_fp8(problem.gpu)):
        raise _bad_pin(pins, "kv_cache_dtype", reason)
    if reason := rules.why_no_sleep(model, uses_fp8):
        if pins.engine_mode == "sleep":
            raise _bad_pin(pins, "engine_mode", reason)
        if pins.offload_trainer:
            raise _bad_pin(pins, "offload_trainer", f"it needs a sleeping engine, and {reason}")
    if pins.offload_trainer and (pins.engine_mode == "resident" or pins.shard_trainer):
        raise _bad_pin(pins, "offload_trainer", "it needs a sleeping engine and unsharded weights")
    if pins.share_weights and problem.why_no_sharing:
        raise _bad_pin(pins, "share_weights", problem.why_no_sharing)
    if pins.share_weights and (pins.engine_mode == "resident" or pins.offload_trainer):
        raise _bad_pin(pins, "share_weights", "it needs a sleeping engine and no offload_trainer")
    if pins.offload_activations and pins.gradient_checkpointing is False:
        raise _bad_pin(pins, "offload_activations", "it needs gradient_checkpointing")
    if pins.shard_trainer and gpus == 1:
        raise _bad_pin(pins, "shard_trainer", "there is only one GPU")
    if pins.shard_trainer and problem.has_quantized_weights:
        raise _bad_pin(pins, "shard_trainer", "Flash does not shard quantized weights")
    if (pins.tensor_parallel_size or 1) > 1 and model.is_quantized:
        raise _bad_pin(pins, "tensor_parallel_size", "Flash does not split quantized weights")
    is_decoded = any(one.decoded_from for one in (model, problem.load.teacher) if one)
    if problem.nodes > 1 and (problem.has_quantized_weights or is_decoded):
        raise KeyRefused(
            "worker.nodes", "quantized weights are kept on one machine. Set worker.nodes=1."
        )
    sleeps = pins.engine_mode == "sleep" or bool(pins.offload_trainer or pins.share_weights)
    reason = rules.why_no_overlap(problem.load, problem.is_single_process, sleeps)
    if pins.overlap_update and reason:
        raise _bad_pin(pins, "overlap_update", reason)
    if pins.single_process and gpus > 1:
        raise _bad_pin(pins, "single_process", rules.single_process(gpus).reason)
    if pins.in_process_engine is False and problem.is_single_process:
        raise _bad_pin(pins, "in_process_engine", "it also needs engine.single_process=false")
    in_process = rules.in_process_engine(
        problem.nodes, pins.tensor_parallel_size or 1, bool(pins.shard_trainer)
    )
    if pins.in_process_engine and not in_process.value:
        raise _bad_pin(pins, "in_process_engine", in_process.reason)
    is_in_process = in_process.value and pins.in_process_engine is not False
    merging = rules.merge_adapter(model, is_in_process)
    if pins.merge_adapter and not merging.value:
        raise _bad_pin(pins, "merge_adapter", merging.reason)
    kernels = rules.lora_kernels(is_in_process)
    if pins.lora_kernels == "flash" != kernels.value:
        raise _bad_pin(pins, "lora_kernels", kernels.reason)
    if pins.fused_decoding and not (decoding := rules.fused_decoding(problem.gpu)).value:
        raise _bad_pin(pins, "fused_decoding", decoding.reason)
    each = gpus // problem.nodes
    if not rules.splits_evenly(model, each, pins.tensor_parallel_size or 1):
        reason = f"it must divide the {each} GPUs and the model's {model.heads} attention heads"
        raise _bad_pin(pins, "tensor_parallel_size", reason)
    if pins.max_lora_rank and pins.max_lora_rank < problem.load.lora_rank:
        raise _bad_pin(pins, "max_lora_rank", f"the adapter's rank is {problem.load.lora_rank}")
    if pins.ray_cpus and pins.ray_cpus < rules.reserved_ray_cpus(gpus):
        raise _bad_pin(pins, "ray_cpus", f"verl reserves {rules.reserved_ray_cpus(gpus)}")


def check_flashinfer_pin(machine: Machine, pins: EngineConfig) -> None:
    if "FLASHINFER" in (pins.attention_backend or "").upper() and not machine.has_flashinfer:
        reason = "FlashInfer builds its kernels with CUDA 13's nvcc, which is not on this machine"
        raise _bad_pin(pins, "attention_backend", reason)


def does_not_fit(problem: Problem) -> InputError:
    gpu, needed = problem.gpu, problem.least_memory()
    work = describe_work(problem.model, problem.load)
    if problem.host_bytes is not None and (on_host := problem.least_host_memory()):
        parts = (f"{gib(size)} for {key.replace('_', ' ')}" for key, size in on_host.parts.items())
        need, has = gib_apart(on_host.peak, problem.host_bytes)
        cause = (
            f"{work} needs about {need} of host memory"
            f"{' on each node' * (problem.nodes > 1)} ({', '.join(parts)}); this machine has "
            f"{has}."
        )
        larger = f"a machine or container with {ceil(on_host.peak / GIB)} GiB of memory"
        return refusal(cause, [larger, *_fixes(problem)])
    if needed <= memory.budget(gpu.memory_bytes, gpu.used_bytes):
        cause = f"The pinned engine memory does not suit {work}."
    else:
        held = f", of which other processes hold {gib(gpu.used_bytes)}" if gpu.used_bytes else ""
        need, has = gib_apart(needed / (1 - memory.MARGIN), gpu.memory_bytes)
        each = " on each GPU" * (problem.gpus > 1)
        cause = f"{work} needs about {need}{each}; the {gpu.name} has {has}{held}."
    return refusal(cause, list(_fixes(problem)))


def describe_work(model: ModelShape, load: Workload) -> str:
    if not load.generates:
        return f"{model.name} with {load.prompt_tokens:,}-token rows"
    teacher = f" and the teacher {load.teacher.name}" if load.teacher else ""
    return f"{model.name} with {load.completion_tokens:,}-token completions{teacher}"


def refusal(cause: str, fixes: list[str]) -> InputError:
    advice = f"These fit: {', or '.join(fixes)}." if fixes else "Choose a smaller model."
    return InputError(f"{cause}\n  {advice}")


def shorter_sequences(load: Workload, fits: Callable[[Workload], bool]) -> Iterator[str]:
    def fitting(most: int, shorten: Callable[[int], Workload]) -> int | None:
        """The largest power of two under `most` that fits."""
        powers = (1 << power for power in reversed(range((most - 1).bit_length())))
        return next((n for n in powers if n >= FEWEST_SUGGESTED_TOKENS and fits(shorten(n))), None)

    if load.generates:
        if tokens := fitting(load.completion_tokens, lambda n: replace(load, completion_tokens=n)):
            yield f"rollout.max_completion_tokens={tokens}"
    elif tokens := fitting(load.prompt_tokens, lambda n: replace(load, prompt_tokens=n)):
        yield f"train.max_tokens={tokens}"
    text, image = load.prompt_tokens - load.image_tokens, load.image_tokens
    if tokens := fitting(image, lambda n: replace(load, image_tokens=n, prompt_tokens=text + n)):
        yield f"images of about {tokens} tokens, through data.image_processor_kwargs"
    if load.teacher and fits(replace(load, teacher=None)):
        yield "the teacher on another machine, behind teacher.url"


def quantizations(
    model: ModelShape, load: Workload, fits: Callable[[ModelShape, Workload], bool]
) -> Iterator[str]:
    """The mildest one that fits. The teacher's comes first, since it leaves the student exact."""

    def choices(shape: ModelShape | None, key: str) -> list[tuple[str, Any]]:
        can = shape and shape.quantizable_parameters and not shape.is_quantized
        schemes = OWN_SCHEMES.values() if can else ()
        return [("", shape), *((f"{key}={s.name}", shape.quantized(s)) for s in schemes if shape)]

    pairs = product(choices(model, "quantization"), choices(load.teacher, "teacher.quantization"))
    for (own, student), (theirs, teacher) in pairs:
        if (own or theirs) and fits(student, replace(load, teacher=teacher)):
            yield f"{own} {theirs}".strip()
            return


def _fixes(problem: Problem) -> Iterator[str]:
    def fits(**changes: Any) -> bool:
        try:
            check_verl_pins(changed := replace(problem, **changes))
        except InputError:
            return False
        return changed.solve() is not None

    for name in problem.pins.model_dump(exclude_none=True):
        if fits(pins=problem.pins.model_copy(update={name: None})):
            yield f"engine.{name}=null"
    if problem.gpu.used_bytes and fits(gpu=replace(problem.gpu, used_bytes=0)):
        yield "freeing the card"
    yield from shorter_sequences(problem.load, lambda load: fits(load=load))
    yield from quantizations(problem.model, problem.load, lambda m, w: fits(model=m, load=w))
    nodes, each = problem.nodes, problem.gpus // problem.nodes
    if fewer := next((n for n in (4, 2, 1) if n < each and fits(gpus=n * nodes)), None):
        yield f"worker.gpus={fewer}"  # Each GPU has its copies on the host.
    if problem.least_host_memory() is None:
        problem = replace(problem, host_bytes=None)  # Other cards come with another host.
    larger = [gpu for gpu in CATALOGUE.values() if gpu.memory_bytes > problem.gpu.memory_bytes]
    if gpu := next((gpu for gpu in larger if not why_no_verl(gpu) and fits(gpu=gpu)), None):
        yield f"worker.gpu={gpu.key}"
    if more := next((n for n in (2, 4, 8) if n > each and fits(gpus=n * nodes)), None):
        yield f"worker.gpus={more}"
    elif gpu is None and fits(gpu=CATALOGUE["b200"], gpus=8):
        yield "worker.gpu=b200 worker.gpus=8"


def _bad_pin(pins: EngineConfig, name: str, reason: str) -> KeyRefused:
    value = str(getattr(pins, name)).lower()
    return KeyRefused(
        f"engine.{name}",
        f"engine.{name}={value} cannot work: {reason}. Remove it, and Flash derives it.",
    )

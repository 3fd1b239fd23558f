"""Settings that follow from the workload and the hardware alone, each with its reason."""

from math import ceil

from flash.hardware.facts import Machine
from flash.hardware.gpus import Gpu
from flash.models.facts import ModelShape
from flash.plan.facts import Workload
from flash.plan.settings import Setting

MIN_SLOTS = 16
# Completions of real lengths fill about a third of a cache that holds the longest.
EVALUATION_SLOTS_FACTOR = 3
RUN_AHEAD_SLOTS_FACTOR = 2
# Past this, decoding is bound by arithmetic, and a wider batch is no faster for each token.
MAX_EXTRA_SLOTS = 512
MAX_WORKERS = 8
MAX_WORKERS_WITH_IMAGES = 4
ENGINE_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
RAY_CPUS_PER_GPU = 3
DECODE_STRIDE = 8
# At 4B, strides save 2% of decoding, which is about what the tokens past a completion's end cost.
SMALL_MODEL_PARAMETERS = 5_000_000_000
# Under this, the CPU's launches set the pace of both a pass and decoding.
OVERLAP_PARAMETERS = 1_000_000_000


def max_num_seqs(load: Workload, replicas: int = 1) -> Setting[int]:
    """vLLM pays for every slot up front, in CUDA graphs and recurrent state."""
    share = ceil(load.sequences_per_step / replicas)
    reason = f"a step submits {load.sequences_per_step} sequences"
    if replicas > 1:
        reason += f", and each of {replicas} replicas gets {share}"
    if share < MIN_SLOTS:
        reason += f"; {MIN_SLOTS} is the floor"
    return Setting(max(MIN_SLOTS, share), reason)


def most_useful_slots(load: Workload, replicas: int = 1) -> Setting[int]:
    """Slots beyond a step's share its cache, so they cost little more than their graphs."""
    step = max_num_seqs(load, replicas)
    share = ceil(load.sequences_per_step / replicas)
    evaluated = min(ceil(load.held_out_rows / replicas), EVALUATION_SLOTS_FACTOR * share)
    further = {
        f"an evaluation {load.held_out_rows:,}": evaluated,
        "the steps ahead as many again": RUN_AHEAD_SLOTS_FACTOR * share * load.runs_ahead,
    }
    what = max(further, key=further.__getitem__)
    slots = min(further[what], MAX_EXTRA_SLOTS)
    return Setting(slots, f"{step.reason}, and {what}") if slots > step.value else step


def lowered(wanted: Setting[int], slots: int, holder: str, load: Workload) -> Setting[int]:
    if slots >= wanted.value:
        return wanted
    limit = f"{holder} holds only {slots} of {load.sequence_tokens:,} tokens at once"
    return Setting(slots, f"{wanted.reason}, but {limit}")


def gradient_checkpointing(is_needed: bool) -> Setting[bool]:
    if is_needed:
        return Setting(True, "there is no room to keep every layer's activations")
    return Setting(False, "the activations fit, which saves a second forward pass")


def max_model_len(load: Workload) -> Setting[int]:
    return Setting(
        load.sequence_tokens,
        f"the longest prompt has {load.prompt_tokens:,} tokens, "
        f"and a completion up to {load.completion_tokens:,}",
    )


def max_lora_rank(load: Workload) -> Setting[int]:
    rank = min(rank for rank in ENGINE_LORA_RANKS if rank >= load.lora_rank)
    return Setting(rank, f"the smallest size vLLM offers that holds rank {load.lora_rank}")


def agent_loop_workers(load: Workload, machine: Machine) -> Setting[int]:
    limit = MAX_WORKERS_WITH_IMAGES if load.has_images else MAX_WORKERS
    why = "with images" if load.has_images else "in all"
    if machine.cpus < limit:
        limit, why = machine.cpus, "for as many CPUs"
    workers = max(n for n in range(1, limit + 1) if load.sequences_per_step % n == 0)
    return Setting(workers, f"divides {load.sequences_per_step} sequences; at most {limit} {why}")


def ray_cpus(machine: Machine) -> Setting[int]:
    reserved = reserved_ray_cpus(machine.gpus)
    if machine.cpus < reserved:
        return Setting(reserved, f"verl reserves {reserved}, and would wait for ever with fewer")
    return Setting(machine.cpus, "the CPUs this container may use, rather than the host's")


def reserved_ray_cpus(gpus: int) -> int:
    """verl's placement bundles, plus one to schedule each engine's server."""
    return (RAY_CPUS_PER_GPU + 1) * gpus


def enforce_eager(gpu: Gpu) -> Setting[bool]:
    if gpu.capability == (8, 6):
        return Setting(True, "on compute capability 8.6, CUDA graphs can give endless completions")
    return Setting(False, "CUDA graphs remove the launch cost of each decoding step")


def attention_backend(gpu: Gpu, machine: Machine, uses_fp8: bool) -> Setting[str]:
    """Each backend rejects some models, and only vLLM knows which."""
    reason = f"vLLM chooses for this model, card and {'fp8' if uses_fp8 else 'bfloat16'} cache"
    return Setting("auto", reason + ", leaving out FlashInfer" * (not machine.has_flashinfer))


def vision_attention_backend(gpu: Gpu) -> Setting[str]:
    if _is_blackwell(gpu):
        return Setting("TORCH_SDPA", "the vision tower's default kernels do not run on Blackwell")
    return Setting("auto", "vLLM's own choice suits this card")


def prefix_caching(model: ModelShape) -> Setting[bool]:
    if model.is_hybrid:
        return Setting(False, "caching recurrent state costs more memory than it saves time")
    return Setting(True, "a group's completions share their prompt")


def packing(model: ModelShape) -> Setting[bool]:
    if model.packable:
        return Setting(True, "attention can be kept inside each sequence, so none is padded")
    return Setting(False, "this model's layers could carry state from one sequence into the next")


def single_process(gpus: int) -> Setting[bool]:
    if gpus > 1:
        return Setting(False, "each GPU needs a worker process, which Ray places")
    return Setting(True, "one GPU needs no Ray, and its libraries are then imported once")


def in_process_engine(nodes: int, tensor_parallel: int, is_sharded: bool) -> Setting[bool]:
    if nodes > 1:
        return Setting(False, "on several nodes, verl places the engines")
    if tensor_parallel > 1:
        return Setting(False, "an engine that spans GPUs needs processes of its own")
    if is_sharded:
        return Setting(False, "no process holds the trainer's whole weights")
    return Setting(True, "each GPU's engine then takes the adapter straight from its trainer")


def merge_adapter(
    model: ModelShape, is_single_process: bool, is_fused: bool = True
) -> Setting[bool]:
    """`is_single_process` says that an engine is in its trainer's process, under Ray too."""
    if model.is_quantized:
        return Setting(False, "quantized weights are too coarse to hold the adapter's changes")
    if not is_fused:
        return Setting(False, "unfused layers round away small updates, which merging would keep")
    if not is_single_process:
        return Setting(False, "the engine is in another process than the trainer's weights")
    if model.experts or model.is_hybrid or not model.packable:
        return Setting(False, "vLLM may rearrange this kind of model's weights after loading them")
    return Setting(True, "sampling then costs no more than it does without an adapter")


def lora_kernels(is_in_process: bool) -> Setting[str]:
    if not is_in_process:
        return Setting("vllm", "the engine is in another process than the trainer's weights")
    return Setting("flash", "an adapter that is not merged then costs two small products a layer")


def fused_decoding(gpu: Gpu) -> Setting[bool]:
    if gpu.capability != (9, 0):
        return Setting(False, f"its kernels are written for Hopper, and not for the {gpu.name}")
    return Setting(True, "dense Llama and Qwen layers then decode with fewer and faster kernels")


def decode_stride(model: ModelShape, load: Workload, merges: bool) -> Setting[int]:
    """An adapter in Flash's buffers counts as merged, since vLLM knows of neither."""
    if not merges or load.has_images:
        return Setting(1, "an engine with vLLM's LoRA kernels or with images cannot take strides")
    if model.is_hybrid:
        return Setting(1, "an engine with recurrent state cannot take strides")
    if model.parameters > SMALL_MODEL_PARAMETERS:
        return Setting(1, "this model's tokens take about as long to compute as to schedule")
    return Setting(DECODE_STRIDE, "a small model's tokens take longer to schedule than to compute")


def why_no_overlap(load: Workload, is_single_process: bool, sleeps: bool) -> str | None:
    if not load.trains_by_group:
        return (
            "only GRPO overlaps, with one update a step, no run_ahead, and no advantage_scale=batch"
        )
    if not is_single_process:
        return "only a run without Ray overlaps"
    return "the engine and the update take turns with the memory" if sleeps else None


def overlap_update(
    model: ModelShape, load: Workload, is_single_process: bool, sleeps: bool
) -> Setting[bool]:
    if reason := why_no_overlap(load, is_single_process, sleeps):
        return Setting(False, reason)
    if model.parameters < OVERLAP_PARAMETERS:
        return Setting(False, "so small a model waits for the CPU, which more passes would load")
    return Setting(True, "scored groups are trained while the longest completions still decode")


def why_no_fp8(gpu: Gpu) -> str | None:
    if gpu.capability < (8, 9):
        return f"fp8 needs compute capability 8.9, and the {gpu.name} has {gpu.capability_text}"
    return None


def why_no_sleep(model: ModelShape, uses_fp8: bool) -> str | None:
    if model.is_hybrid and model.experts:
        return "a hybrid mixture of experts hangs on waking"
    if model.is_hybrid and uses_fp8:
        return "waking resets a hybrid model's fp8 cache, and crashes"
    return None


def why_no_sharing(model: ModelShape, is_single_process: bool) -> str | None:
    if not is_single_process:
        return "only a run without Ray shares them"
    if not model.shareable:
        return "vLLM may rearrange this kind of model's weights after loading them"
    return None


def splits_evenly(model: ModelShape, gpus: int, tensor_parallel: int) -> bool:
    kv_splits = model.kv_heads % tensor_parallel == 0 or tensor_parallel % model.kv_heads == 0
    return gpus % tensor_parallel == 0 and model.heads % tensor_parallel == 0 and kv_splits


def _is_blackwell(gpu: Gpu) -> bool:
    return gpu.capability[0] in (10, 12)

"""Memory estimates, in bytes. docs/planning.md explains the terms."""

from collections.abc import Callable
from math import ceil

from flash.models.facts import IMAGE_CACHE, ModelShape
from flash.plan.facts import Workload
from flash.units import GIB, MIB

BF16, FP32 = 2, 4
# 4.25 bits, and the padding that vLLM's kernels add.
MXFP4 = 0.62
MARGIN = 0.05
# Activations are offloaded only where the other choice is to refuse the run.
OFFLOADING_MARGIN = 0.045
CUDA_PROCESS = int(0.9 * GIB)
KV_BLOCK_TOKENS = 16
PREFILL_TOKENS = 8192
# Where weights are shared, memory is short, and the models large enough to fill a GPU with this.
SHARED_PREFILL_TOKENS = 2048
MLP_CHUNK_TOKENS = 4096
LOGITS_PER_CHUNK = 1 << 27
# The fused loss keeps 6 bytes for each logit, where the plain one keeps 16.
FUSED_LOGITS_PER_CHUNK = LOGITS_PER_CHUNK * 16 // 6
# A prompt that a pack computes once still has its keys and values copied for each sequence.
SHARED_PROMPT_COST = 1 / 8
# A packed gated-delta layer keeps a 16th of its state's size for each slot of a chunk, and up to
# 1.5 slots for each token.
PACKED_STATE_SHARE = 1 / 10
GRAPH_BYTES_PER_SLOT = MIB // 2
# cuBLAS keeps its fast kernels for aligned sizes, so the LoRA buffers' ranks are padded to this.
RANK_MULTIPLE = 16
# In layers that vLLM joins, the Bs lie along a diagonal, and the zeros beside it take room too.
LORA_BUFFER_FACTOR = 1.55
# Some models take an image's features in at their first layers too.
FEATURE_LEVELS = 4
# On the host. Libraries and memory-mapped weights are left out, since the kernel can drop them.
GPU_PROCESS = 2 * GIB
TORCH_PROCESS = GIB // 2
REWARD_PROCESS = 100 * MIB
RAY_PROCESSES = GIB
# vLLM keeps a sleeping engine's weights in pinned memory, and torch rounds each pinned
# allocation up to a power of two.
PINNED_ROUNDING = 1.3


def budget(capacity: int, used: int = 0, margin: float = MARGIN) -> int:
    return int(capacity * (1 - margin)) - used


def engine_weights(model: ModelShape, lora_parameters: int) -> int:
    plain = model.weight_bytes(BF16) + BF16 * (lora_parameters - model.mxfp4_parameters)
    return plain + int(MXFP4 * model.mxfp4_parameters)


def lora_buffers(load: Workload) -> int:
    """They stay on the GPU while the engine sleeps."""
    rank = ceil(load.lora_rank / RANK_MULTIPLE) * RANK_MULTIPLE
    return int(LORA_BUFFER_FACTOR * BF16 * load.lora_parameters * rank / load.lora_rank)


def dequantizing(model: ModelShape, width: int, has_kernel: bool) -> int:
    """One layer's weight, and in plain torch its codes too. Some models join two layers in one."""
    each = width + (not has_kernel)
    return model.is_quantized * 2 * each * model.hidden_size * model.mlp_width


def adapter_state(load: Workload) -> int:
    """Weights, gradients, two Adam moments and any starting copy, all in fp32."""
    return (4 + load.needs_reference) * FP32 * load.lora_parameters


def offloaded_activations(model: ModelShape, tokens: int) -> int:
    return tokens * model.layers * BF16 * model.hidden_size


def pass_memory(
    model: ModelShape,
    load: Workload,
    tokens: int,
    checkpointing: bool,
    width: int = BF16,
    fused: bool = False,
    offloading: bool = False,
    has_kernel: bool = False,
    packing: bool = False,
) -> int:
    """The student's pass, or the teacher's, which comes before it and keeps no activations."""
    layer = _layer_activations(model, width, fused)
    kept = model.layers * (width * model.hidden_size if checkpointing else layer)
    # What experts keep beside a packed recurrent layer has not been counted.
    if packing and fused and not (checkpointing or model.experts):
        kept = model.layers * _stateless_activations(model, width, fused)
        kept += int(model.recurrent_layers * model.state_bytes_per_layer * PACKED_STATE_SHARE)
    # The loss is over before the backward pass begins, so only the larger of the two counts.
    loss = tokens * 4 * FP32 * model.hidden_size + _logits(model, load, tokens, fused)
    backward = tokens * layer * (2 if checkpointing else 1)
    if offloading:
        kept = 0
        unheld = model.fusable * max(0, tokens - MLP_CHUNK_TOKENS)
        backward -= unheld * 2 * width * (3 if fused else 4) * model.mlp_width
    student = tokens * kept + max(loss, backward + dequantizing(model, width, has_kernel))
    if load.teacher is None:
        return student
    teacher = tokens * _layer_activations(load.teacher, width)
    teacher += dequantizing(load.teacher, width, has_kernel)
    return max(student, teacher + _logits(load.teacher, load, tokens, fused))


def trainer_images(model: ModelShape, load: Workload, tokens: int, width: int = BF16) -> int:
    """The tower's pass over one image, the features of a pass of `tokens`, and those kept."""
    return IMAGE_CACHE + _images(model, load.image_tokens, tokens, width)


def engine_images(model: ModelShape, load: Workload, slots: int) -> int:
    """vLLM encodes all the images of a prefill batch at once, and keeps as many features."""
    tokens = max(load.image_tokens, min(PREFILL_TOKENS, slots * load.prompt_tokens))
    return _images(model, tokens, tokens, BF16)


def _images(model: ModelShape, encoded: int, held: int, width: int) -> int:
    features = held * FEATURE_LEVELS * model.hidden_size
    return width * (encoded * model.tower_values_per_token + features)


def _layer_activations(model: ModelShape, width: int, fused: bool = False) -> int:
    """What the backward pass needs kept, for one token in one layer."""
    # Without fused kernels, a chunked recurrence keeps several fp32 states every 64 tokens.
    return _stateless_activations(model, width, fused) + model.state_bytes_per_layer // 8


def _stateless_activations(model: ModelShape, width: int, fused: bool) -> int:
    query, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    if fused and model.fusable:
        attention = 2 * (query + kv) + model.has_qk_norm * (query + kv)
        return width * (4 * model.hidden_size + attention + 3 * model.mlp_width)
    return width * (6 * model.hidden_size + 6 * query + 2 * kv + 4 * model.mlp_width)


def _logits(model: ModelShape, load: Workload, tokens: int, fused: bool) -> int:
    """One chunk of logits and their gradients, and unless fused, their softmax and its gradient."""
    logits = tokens * model.vocab_size
    if load.needs_distributions:
        return 6 * FP32 * min(logits, LOGITS_PER_CHUNK)
    if fused and model.fusable:
        return (FP32 + BF16) * min(logits, FUSED_LOGITS_PER_CHUNK)
    return 4 * FP32 * min(logits, LOGITS_PER_CHUNK)


def kv_cache(model: ModelShape, tokens: int, sequences: int, slots: int, width: int) -> int:
    """The cache of a whole engine in which `sequences` reach `tokens`, and `slots` hold state."""
    per_token = model.kv_values_per_token * width
    block = KV_BLOCK_TOKENS
    if model.is_hybrid:
        # vLLM gives every layer one page size, so a block grows until it holds a layer's state.
        block *= max(1, ceil(model.state_bytes_per_layer / (per_token * block)))
    pages = sequences * model.attention_layers * ceil(tokens / block)
    # vLLM keeps one block of every layer back.
    return (pages + slots * model.recurrent_layers + model.layers) * block * per_token


def shared_kv_cache(
    model: ModelShape, load: Workload, prompts: int, sequences: int, width: int
) -> int:
    """As kv_cache, where `sequences` continue a few `prompts`. Only whole blocks are shared, and
    a stride can reach into one more."""
    own = ceil(load.completion_tokens / KV_BLOCK_TOKENS) + 2
    blocks = prompts * (load.prompt_tokens // KV_BLOCK_TOKENS) + sequences * own
    return kv_cache(model, blocks * KV_BLOCK_TOKENS, 1, 0, width)


def prefill_tokens(shares_weights: bool) -> int:
    return SHARED_PREFILL_TOKENS if shares_weights else PREFILL_TOKENS


def engine_workspace(model: ModelShape, slots: int, eager: bool, shared: bool = False) -> int:
    """One prefill batch, the sampler's logits, and the CUDA graphs."""
    prefill = prefill_tokens(shared) * BF16 * (8 * model.hidden_size + 4 * model.mlp_width)
    return prefill + 6 * FP32 * slots * model.vocab_size + cuda_graphs(slots, eager)


def cuda_graphs(slots: int, eager: bool) -> int:
    return 0 if eager else 64 * MIB + slots * GRAPH_BYTES_PER_SLOT


def largest(low: int, high: int, fits: Callable[[int], bool]) -> int | None:
    """The largest number in [low, high] that fits, given that all smaller ones do too."""
    if not fits(low):
        return None
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def host_processes(gpus: int, engines: int, reward_workers: int, has_ray: bool) -> int:
    """`engines` counts those that run in processes of their own, under Ray."""
    size = TORCH_PROCESS + gpus * GPU_PROCESS + reward_workers * REWARD_PROCESS
    if has_ray:
        size += RAY_PROCESSES + TORCH_PROCESS  # The second is the loop's.
    if engines:
        # A vLLM worker for each GPU, and a server and a core for each engine.
        size += gpus * GPU_PROCESS + 2 * engines * TORCH_PROCESS
    return size


def sharded_loading(model: ModelShape, load: Workload) -> int:
    """One rank reads the student and then the teacher. Dense weights stay memory-mapped, but
    transformers copies experts to fuse them."""
    copied = [one.parameters for one in (model, load.teacher) if one and one.experts]
    return BF16 * max(copied, default=0)

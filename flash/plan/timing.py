"""A rough estimate of how long a run takes, for choosing and pricing a rented card.

Every completion is taken to reach its limit. The efficiencies are fitted to the H100 results in
docs/performance.md, and other cards are scaled by their makers' figures.
"""

from math import ceil

from flash.models.facts import ModelShape
from flash.plan.facts import Workload
from flash.plan.memory import BF16
from flash.plan.settings import Plan

# Memory bandwidth in TB/s, and dense bfloat16 TFLOP/s with float32 sums.
SPEEDS = {
    "a10g": (0.6, 70),
    "l4": (0.3, 121),
    "rtx4090": (1.0, 165),
    "rtx3090": (0.94, 71),
    "rtx5090": (1.8, 210),
    "a100-40gb": (1.55, 312),
    "l40s": (0.86, 362),
    "a40": (0.7, 150),
    "rtx6000ada": (0.96, 364),
    "a6000": (0.77, 155),
    "h100": (3.35, 989),
    "a100": (2.0, 312),
    "h100nvl": (3.9, 835),
    "rtxpro6000": (1.6, 500),
    "h200": (4.8, 989),
    "b200": (8.0, 2250),
}
COMPUTE_EFFICIENCY = 0.42
# What decoding a token costs beside reading weights and cache: kernel launches, and Python.
LAYER_SECONDS = 35e-6
SEQUENCE_SECONDS = 22e-6


def run_seconds(model: ModelShape, load: Workload, plan: Plan, steps: int, eval_rows: int) -> float:
    """`eval_rows` is the sum over all evaluations."""
    assert plan.gpu
    bandwidth, compute = (1e12 * speed for speed in SPEEDS[plan.gpu.key])
    generating = _generation_seconds(model, load, plan, bandwidth) if load.generates else 0.0
    updating = _update_operations(model, load, plan) / plan.gpus / (COMPUTE_EFFICIENCY * compute)
    evaluating = generating if load.generates else updating / 2
    return steps * (generating + updating) + evaluating * eval_rows / load.sequences_per_step


def _generation_seconds(model: ModelShape, load: Workload, plan: Plan, bandwidth: float) -> float:
    split = plan.engine.tensor_parallel_size
    share = ceil(load.sequences_per_step * split / plan.gpus)
    batch = min(share, plan.engine.max_num_seqs)
    tokens = (load.mean_prompt_tokens or load.prompt_tokens) + load.completion_tokens / 2
    cache = batch * tokens * model.attention_layers * model.kv_values_per_token
    reading = BF16 * (model.parameters + cache) / split / bandwidth
    a_token = reading + model.layers * LAYER_SECONDS + batch * SEQUENCE_SECONDS
    return ceil(share / batch) * load.completion_tokens * a_token


def _update_operations(model: ModelShape, load: Workload, plan: Plan) -> int:
    length = (load.mean_prompt_tokens or load.prompt_tokens) + load.completion_tokens
    # Frozen weights need no gradient, so the backward pass costs what the forward one does.
    passes = 3 if plan.trainer.gradient_checkpointing else 2
    weights = passes * _active(model) + (_active(load.teacher) if load.teacher else 0)
    return 2 * weights * length * load.sequences_per_step


def _active(model: ModelShape) -> int:
    """The weights that one token passes through."""
    layer = 3 * model.mlp_width + 2 * (model.heads + model.kv_heads) * model.head_dim
    routed = model.hidden_size * (model.layers * layer + model.vocab_size)
    return routed if model.experts else model.parameters

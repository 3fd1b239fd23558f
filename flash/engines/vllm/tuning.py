"""Patches that make training's vLLM faster or more precise. They keep the rules of patches.py."""

from importlib import import_module
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from flash.engines.patches import expect_source, unexpected_source

FUSED_HEAD_SIZES = (64, 128, 256)
ROUNDING = 0.02
# For each of vLLM's gated-delta prefill kernels: its warps and block sizes. With the
# fewest stages, each fits the 99 KiB of shared memory that every card has from Ampere on.
DELTA_KERNELS = {
    "cumsum.chunk_local_cumsum_scalar_kernel": (2, {}),
    "chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd_kernel": (4, {"BK": 64}),
    "solve_tril.merge_16x16_to_64x64_inverse_kernel": (4, {}),
    "wy_fast.recompute_w_u_fwd_kernel": (4, {}),
    "chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": (2, {"BV": 32}),
    "chunk_o.chunk_fwd_kernel_o": (4, {"BK": 64, "BV": 64}),
}


def prefer_newer_runner() -> None:
    """vLLM's newer model runner needs less of the CPU, and can stride. vLLM chooses it for dense
    Qwen3 and for Qwen2's mixtures of experts, but not yet for the other two.

    Remove this once vLLM's own list has them.
    """
    from vllm.config import vllm as config

    chooser = config.VllmConfig._is_default_v2_model_runner_model
    expect_source(
        "This vLLM chooses its runner", chooser, "in DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES"
    )
    config.DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES |= {"Qwen2ForCausalLM", "Qwen3MoeForCausalLM"}


def warm_up_plain_sampling() -> None:
    """vLLM compiles a kernel for every sampling option as it starts, which takes about 10 s on a
    cold start. One that a run does use is then compiled in its first step.

    Remove this once vLLM can be told which options to prepare.
    """
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu import warmup

    expect_source(
        "This vLLM warms up", warmup.warmup_kernels, "SamplingParams.for_sampler_warmup()"
    )
    SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(logprobs=0))


def widen_logprob_kernel() -> None:
    """vLLM's kernel reads each row twice with few threads, which a large vocabulary feels.

    Remove this once vLLM's kernel is as fast as target_logprobs.
    """
    from vllm.v1.worker.gpu.sample import logprob

    from flash.models.fused.operations import target_logprobs

    own, call = logprob.compute_token_logprobs, "compute_token_logprobs(logits, logprob_token_ids)"
    expect_source("This vLLM computes log-probabilities", logprob.compute_topk_logprobs, call)

    def compute(logits: Tensor, token_ids: Tensor) -> Tensor:
        if token_ids.shape[1] != 1 or logits.dtype != torch.float32 or not logits.is_contiguous():
            return own(logits, token_ids)
        return target_logprobs(logits, token_ids.flatten().long(), logits.shape[1])[0][:, None]

    logprob.compute_token_logprobs = compute


def skip_token_ranks() -> None:
    """vLLM reads each row of logits once more to rank its sampled token, which Flash never reads.

    Remove this once a request can ask for its tokens' log-probabilities alone.
    """
    from vllm.v1.outputs import LogprobsTensors
    from vllm.v1.worker.gpu.sample import logprob, sampler

    own = logprob.compute_topk_logprobs
    expect_source("This vLLM ranks tokens", own, "selected_token_ranks=token_ranks,")

    def compute(logits: Tensor, count: int, tokens: Tensor, ends: Any, **options: Any) -> Any:
        if count or options["max_per_req_token_ids"]:
            return own(logits, count, tokens, ends, **options)
        logprobs = logprob.compute_token_logprobs(logits, tokens[:, None])
        return LogprobsTensors(tokens[:, None], logprobs, torch.zeros_like(tokens), ends)

    sampler.compute_topk_logprobs = compute


def compute_logits_in_fp32(model: Any) -> None:
    """Logits in bfloat16 would be a third of the gap between the sampler and the trainer.

    Remove this once vLLM's head_dtype applies to models that generate.
    """
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    from flash.models.fused.lora import fp32_product

    call = "lm_head.quant_method.apply(lm_head, hidden_states, bias="
    expect_source("This vLLM computes logits", LogitsProcessor._get_logits, call)

    class PreciseHead(UnquantizedEmbeddingMethod):
        def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
            logits = fp32_product(x, layer.weight.T)
            return logits if bias is None else logits + bias

    head = getattr(model, "lm_head", None)
    if head is not None and type(head.quant_method) is UnquantizedEmbeddingMethod:
        head.quant_method = PreciseHead()


def fuse_qk_norm_rope(model: Any) -> None:
    """Three small kernels in each Qwen3 layer become vLLM's own fused one, which only its
    compiler uses. A model stays as it is if the two do not agree.

    Remove this once an uncompiled Qwen3Attention calls fused_qk_norm_rope.
    """
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.model_executor.models.qwen3 import Qwen3Attention

    layers = [module for module in model.modules() if type(module) is Qwen3Attention]
    if not layers or not all(
        type(layer.rotary_emb) is RotaryEmbedding and layer.head_dim in FUSED_HEAD_SIZES
        for layer in layers
    ):
        return
    expect_source(
        "This vLLM computes Qwen3's attention",
        Qwen3Attention.forward,
        "qkv, _ = self.qkv_proj(hidden_states)",
        "q, k = self.rotary_emb(positions, q, k)",
        "attn_output = self.attn(q, k, v)",
        "output, _ = self.o_proj(attn_output)",
    )
    _fuse_if_equal(layers)


@torch.no_grad()
def _fuse_if_equal(layers: list[Any]) -> None:
    layer, weight = layers[0], layers[0].q_norm.weight
    positions = torch.arange(8, device=weight.device)
    joined = weight.new_empty(len(positions), layer.q_size + 2 * layer.kv_size).normal_()
    query, key, _ = (x.unflatten(-1, (-1, layer.head_dim)) for x in _split(layer, joined))
    normed = (layer.q_norm(query).flatten(1), layer.k_norm(key).flatten(1))
    expected = torch.cat(layer.rotary_emb(positions, *normed), -1).float()
    found = torch.cat(_norm_and_rotate(layer, positions, joined)[:2], -1).float()
    if (found - expected).norm() < ROUNDING * expected.norm():
        for layer in layers:
            layer.forward = MethodType(_attend, layer)


def _attend(layer: Any, positions: Tensor, hidden_states: Tensor) -> Any:
    joined, _ = layer.qkv_proj(hidden_states)
    return layer.o_proj(layer.attn(*_norm_and_rotate(layer, positions, joined)))[0]


def _norm_and_rotate(layer: Any, positions: Tensor, joined: Tensor) -> list[Tensor]:
    from vllm import _custom_ops

    _custom_ops.fused_qk_norm_rope(
        joined,
        *(layer.num_heads, layer.num_kv_heads, layer.num_kv_heads, layer.head_dim),
        *(layer.q_norm.variance_epsilon, layer.q_norm.weight, layer.k_norm.weight),
        *(layer.rotary_emb.cos_sin_cache, layer.rotary_emb.is_neox_style, positions),
    )
    return _split(layer, joined)


def _split(layer: Any, joined: Tensor) -> list[Tensor]:
    return list(joined.split([layer.q_size, layer.kv_size, layer.kv_size], -1))


def fuse_offset_norms(model: Any) -> None:
    """Uncompiled, each norm of Gemma or Qwen3.5 is a dozen small kernels. It becomes the trainer's
    one, after the sum with the residual.

    Remove this once GemmaRMSNorm.forward_cuda has a kernel of its own.
    """
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    from flash.models.fused.operations import rms_norm

    def forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        summed = x.contiguous() if residual is None else (x + residual).to(x.dtype).contiguous()
        normed = rms_norm(summed, norm.weight, norm.variance_epsilon, offset=1)
        return normed if residual is None else (normed, summed)

    if norms := [module for module in model.modules() if type(module) is GemmaRMSNorm]:
        expect_source(
            "This vLLM computes a norm",
            GemmaRMSNorm.forward_native,
            "weight = self.weight.float() + 1.0",
            "ir.ops.fused_add_rms_norm(x, residual, weight, self.variance_epsilon)",
        )
    for norm in norms:
        norm.forward = MethodType(forward, norm)


def skip_delta_autotuning() -> None:
    """Triton compiles nearly 90 variants of the gated-delta prefill kernels to choose six, which
    is most of a cold start. Prefill is too small a share of a training step to repay that.

    Remove this once vLLM gives those kernels fixed configurations.
    """
    for path, (warps, blocks) in DELTA_KERNELS.items():
        module, name = f"vllm.model_executor.layers.fla.ops.{path}".rsplit(".", 1)
        # The autotuner is inside triton.heuristics. Given one configuration, it times none.
        tuner = getattr(getattr(import_module(module), name, None), "fn", None)
        offered = getattr(tuner, "configs", ())
        fitting = [one for one in offered if (one.num_warps, one.kwargs) == (warps, blocks)]
        if not (tuner and fitting):
            raise unexpected_source("This vLLM tunes its gated-delta kernels")
        tuner.configs = [min(fitting, key=lambda one: one.num_stages)]

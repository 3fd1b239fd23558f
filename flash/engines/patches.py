"""Every change to vLLM's or Ray's behaviour that no extension point allows.

Each patch first checks the code that it changes. Each imports its own part of vLLM, so that a
process pays only for those that it applies.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib import import_module
from types import MethodType
from typing import Any

import ray
import torch
from torch import Tensor

from flash.errors import RunError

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


def skip_ray_dashboard() -> None:
    """Even with the dashboard and usage statistics off, Ray starts the dashboard's process, waits
    for it, and has it ask cloud metadata addresses which cloud this is.

    Remove this once include_dashboard=False starts no process.
    """
    _expect(
        f"Ray {ray.__version__} starts",
        ray._private.node.Node.start_api_server,
        "ray._private.services.start_api_server(",
        "if process_info is not None:",
    )
    ray._private.services.start_api_server = lambda *_, **__: ("", None)


def free_ray_agent_port() -> None:
    """The one port of a private Ray that is fixed, so that two runs on a machine would share it.

    Remove this once ray.init has an argument for it.
    """
    parameter = ray._private.parameter
    if "dashboard_agent_listen_port" not in inspect.signature(parameter.RayParams).parameters:
        raise _unexpected(f"Ray {ray.__version__} chooses its ports")
    parameter.RayParams = partial(parameter.RayParams, dashboard_agent_listen_port=0)


def prefer_newer_runner() -> None:
    """vLLM's newer model runner needs less of the CPU, and can stride. vLLM chooses it for dense
    Qwen3 and for Qwen2's mixtures of experts, but not yet for the other two.

    Remove this once vLLM's own list has them.
    """
    from vllm.config import vllm as config

    chooser = config.VllmConfig._is_default_v2_model_runner_model
    _expect("This vLLM chooses its runner", chooser, "in DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES")
    config.DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES |= {"Qwen2ForCausalLM", "Qwen3MoeForCausalLM"}


def widen_logprob_kernel() -> None:
    """vLLM's kernel reads each row twice with few threads, which a large vocabulary feels.

    Remove this once vLLM's kernel is as fast as target_logprobs.
    """
    from vllm.v1.worker.gpu.sample import logprob

    from flash.models.fused.operations import target_logprobs

    own, call = logprob.compute_token_logprobs, "compute_token_logprobs(logits, logprob_token_ids)"
    _expect("This vLLM computes log-probabilities", logprob.compute_topk_logprobs, call)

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
    _expect("This vLLM ranks tokens", own, "selected_token_ranks=token_ranks,")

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
    _expect("This vLLM computes logits", LogitsProcessor._get_logits, call)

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
    _expect(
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
        _expect(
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
            raise _unexpected("This vLLM tunes its gated-delta kernels")
        tuner.configs = [min(fitting, key=lambda one: one.num_stages)]


@cache
def count_whole_images() -> None:
    """transformers counts an image that SmolVLM does not split as no tiles, where it makes one.
    vLLM then hands the tower none of its pixels.

    Remove this once transformers' get_number_of_image_patches counts that tile.
    """
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo

    own = Idefics3ProcessingInfo.get_num_patches
    _expect("This vLLM counts an image's tiles", own, "return num_patches")
    Idefics3ProcessingInfo.get_num_patches = lambda info, **size: max(1, own(info, **size))


def hide_flashinfer() -> None:
    """vLLM takes FlashInfer for usable if it is installed, though most of its kernels are built
    on first use, by nvcc. Where it does not import, vLLM chooses among its other kernels.

    Remove this once vLLM's has_flashinfer() and its attention backends look for nvcc.
    """
    from vllm.utils.flashinfer import has_flashinfer

    _expect("This vLLM looks for FlashInfer", has_flashinfer, 'find_spec("flashinfer")')
    sys.modules["flashinfer"] = None  # type: ignore[assignment]
    has_flashinfer.cache_clear()


def keep_transformers_classes() -> None:
    """vLLM's transformers backend prepares the decoder for torch.compile by rewriting its class,
    which a trainer in the same process also uses. Flash runs vLLM uncompiled.

    Remove this once vLLM decorates a subclass or an instance.
    """
    from vllm.model_executor.models.transformers.base import Base

    if not hasattr(Base, "_decorate_cls_for_torch_compile"):
        raise _unexpected("This vLLM compiles transformers' models")
    Base._decorate_cls_for_torch_compile = lambda *_, **__: None


@cache
def leave_experts_unadapted() -> None:
    """vLLM refuses any adapter for a model that does not say how to adapt its routed experts, such
    as Gemma 4 or Granite. Flash never adapts those.

    Remove this once vLLM asks only when lora_target_modules includes the experts.
    """
    from vllm.lora import model_manager
    from vllm.model_executor.utils import get_moe_expert_mapping, get_packed_modules_mapping

    own, caller = model_manager.process_packed_modules_mapping, model_manager.LoRAModelManager
    _expect("This vLLM adapts experts", caller.__init__, "= process_packed_modules_mapping(")

    def mapping(model: Any, **options: Any) -> Any:
        if get_moe_expert_mapping(model):
            return own(model, **options)
        return get_packed_modules_mapping(model)

    model_manager.process_packed_modules_mapping = mapping


@cache
def find_gpt_oss_experts() -> None:
    """vLLM has moved the experts' weights, and its loader for bfloat16 looks in the old place.

    Remove this once _load_weights_other calls remap_moe_expert_weights.
    """
    from vllm.model_executor.model_loader.weight_utils import remap_moe_expert_weights
    from vllm.model_executor.models.gpt_oss import GptOssModel

    own = GptOssModel._load_weights_other
    if list(inspect.signature(own).parameters)[-2:] != ["weights", "stacked_params_mapping"]:
        raise _unexpected("This vLLM loads gpt-oss")

    def load(model: Any, *arguments: Any) -> Any:
        *ranks, weights, stacked = arguments
        moved = remap_moe_expert_weights(weights, dict(model.named_parameters()))
        return own(model, *ranks, moved, stacked)

    GptOssModel._load_weights_other = load


@cache
def excuse_unused_gemma4_norms() -> None:
    """A layer that reads an earlier one's keys has no norm for its own, so transformers saves
    none. vLLM refuses such a checkpoint, though it never uses that norm.

    Remove this once vLLM builds no k_norm for those layers.
    """
    from vllm.model_executor.models.gemma4 import Gemma4Attention, Gemma4Model

    own = Gemma4Model.load_weights
    _expect(
        "This vLLM builds Gemma 4", Gemma4Attention.__init__, "self.k_norm =", "is_kv_shared_layer"
    )

    def load(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return own(model, weights) | {
            f"{name}.k_norm.weight"
            for name, layer in model.named_modules()
            if isinstance(layer, Gemma4Attention) and layer.is_kv_shared_layer
        }

    Gemma4Model.load_weights = load


@cache
def accept_weight_only_fp8_blocks() -> None:
    """With no quantised activations, vLLM passes None where it then asserts False.

    Remove this once CompressedTensorsW8A16Fp8 loads such a checkpoint.
    """
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        CompressedTensorsW8A16Fp8 as Scheme,
    )

    own = Scheme.process_weights_after_loading
    _expect("This vLLM loads FP8 weights", own, "assert self.is_static_input_scheme is False")

    def process(scheme: Any, layer: Any) -> None:
        scheme.is_static_input_scheme = bool(scheme.is_static_input_scheme)
        own(scheme, layer)

    Scheme.process_weights_after_loading = process


def _expect(who_does: str, function: Callable[..., Any], *lines: str) -> None:
    source = inspect.getsource(function)
    if not all(line in source for line in lines):
        raise _unexpected(who_does)


def _unexpected(who_does: str) -> RunError:
    return RunError(
        f"{who_does} differently from the release Flash is tested with. "
        "Install the versions in requirements/gpu.txt.",
        "bad_config",
    )

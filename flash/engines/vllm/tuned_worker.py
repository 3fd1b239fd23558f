"""vLLM's worker, with what an uncompiled model would otherwise lack."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.v1.worker.gpu_worker import Worker

from flash.engines.patches import widen_logprob_kernel
from flash.engines.vllm.strides import sample_stride
from flash.models.fused.lora import fp32_product

FUSED_HEAD_SIZES = (64, 128, 256)
ROUNDING = 0.02


class TunedWorker(Worker):
    def load_model(self, **options: Any) -> None:
        """This comes before the graphs are captured."""
        super().load_model(**options)
        config, model = self.vllm_config, self.get_model()
        if config.lora_config or config.compilation_config.mode:
            return
        widen_logprob_kernel()
        head = getattr(model, "lm_head", None)
        if head is not None and type(head.quant_method) is UnquantizedEmbeddingMethod:
            head.quant_method = _PreciseHead()
        layers = [module for module in model.modules() if type(module) is Qwen3Attention]
        if layers and all(_has_plain_rotary(layer) for layer in layers):
            _fuse_if_equal(layers)

    def sleep(self, level: int = 1) -> None:
        try:
            super().sleep(level)
        except AssertionError as error:
            # It is asleep by then. vLLM compares the whole card's memory, which others also use.
            if "Memory usage increased" not in str(error):
                raise

    def execute_model(self, batch: Any) -> Any:
        self._stride = getattr(batch, "stride", 1)
        return super().execute_model(batch)

    def sample_tokens(self, grammar: Any) -> Any:
        if self._stride > 1:
            return sample_stride(self.model_runner, self._stride)
        return super().sample_tokens(grammar)


class _PreciseHead(UnquantizedEmbeddingMethod):
    """Logits in bfloat16 would be a third of the gap between the sampler and the trainer."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = fp32_product(x, layer.weight.T)
        return logits if bias is None else logits + bias


def _has_plain_rotary(layer: Any) -> bool:
    return type(layer.rotary_emb) is RotaryEmbedding and layer.head_dim in FUSED_HEAD_SIZES


@torch.no_grad()
def _fuse_if_equal(layers: list[Any]) -> None:
    """Three small kernels a layer become vLLM's own fused one, which only its compiler uses."""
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
    _custom_ops.fused_qk_norm_rope(
        joined,
        *(layer.num_heads, layer.num_kv_heads, layer.num_kv_heads, layer.head_dim),
        *(layer.q_norm.variance_epsilon, layer.q_norm.weight, layer.k_norm.weight),
        *(layer.rotary_emb.cos_sin_cache, layer.rotary_emb.is_neox_style, positions),
    )
    return _split(layer, joined)


def _split(layer: Any, joined: Tensor) -> list[Tensor]:
    return list(joined.split([layer.q_size, layer.kv_size, layer.kv_size], -1))

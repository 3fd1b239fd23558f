"""A pass through Qwen3.5-4B's shape, beside one through Qwen3-4B's, and vLLM's patched kernels."""

import time

import torch
import transformers
from torch.nn.functional import normalize

from flash.config.schema import LoraConfig
from flash.engines.vllm import tuning
from flash.models.adapted import AdaptedModel
from flash.models.fused.matching import is_gated_delta
from flash.models.lora import resolve_adapter
from flash.trainer.delta_probe import TOLERANCE, delta_error
from flash.trainer.fusion_probe import enable_fusion
from flash.trainer.logprobs import TokenScorer
from flash.trainer.micro_batches import lay_out
from flash.trainer.packing_probe import enable_packing
from tests.shapes import CONFIGS
from tests.trainer.test_fast_paths import groups

CUDA = torch.device("cuda")
PASSES = {"32 x 128": [(64, [128] * 8)] * 4, "4 x 1,000": [(100, [1000] * 4)]}


def seconds_a_pass(name):
    family, sizes = CONFIGS[name]
    config = transformers.AutoConfig.for_model(family, **sizes)
    with CUDA:
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if layer := next(filter(is_gated_delta, base.modules()), None):
        error = delta_error(type(layer), config, CUDA, torch.bfloat16)
        print(f"\nthe packed layer's largest error: {error:.4f}")
        assert error < TOLERANCE / 2
    model = AdaptedModel(base, resolve_adapter(base, LoraConfig(rank=16)), 0, name)
    scorer, seconds = TokenScorer(model, config.vocab_size, 1.0), {}
    assert enable_packing(model, scorer, config.vocab_size) is None
    assert enable_fusion(model, scorer, config.vocab_size, True, rounds_first=True) is None
    for title, shapes in PASSES.items():
        batch = lay_out(groups(shapes), True, CUDA)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            started = time.perf_counter()
            scorer.score(batch).logprobs_T.mean().backward()
            torch.cuda.synchronize()
            seconds[title] = time.perf_counter() - started
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"{name}, {title}: {seconds[title]:.3f} s, {peak:.1f} GiB")
    return seconds


def test_a_hybrids_pass_is_packed_and_not_far_slower_than_a_dense_ones():
    hybrid, dense = seconds_a_pass("hybrid-4b"), seconds_a_pass("dense-4b")
    # The target is 2. This allows for a card that others use.
    assert all(hybrid[title] < 4 * dense[title] for title in PASSES)


@torch.no_grad()
def test_vllms_untuned_prefill_kernels_give_transformers_result():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
    from vllm.model_executor.layers.fla.ops import chunk_gated_delta_rule

    tuning.skip_delta_autotuning()
    query, key, value = torch.randn(3, 1, 300, 32, 128, device=CUDA).bfloat16()
    log_decay, strength = torch.rand(2, 1, 300, 32, device=CUDA)
    inputs = (normalize(query, dim=-1), normalize(key, dim=-1), value, -log_decay / 50, strength)

    started = time.perf_counter()
    found = chunk_gated_delta_rule(*inputs)[0].float()
    seconds = time.perf_counter() - started

    expected = torch_chunk_gated_delta_rule(*inputs)[0].float()
    error = float((found - expected).norm() / expected.norm())
    print(f"\nthe first prefill took {seconds:.1f} s, with an error of {error:.4f}")
    assert error < TOLERANCE / 2


@torch.no_grad()
def test_vllms_fused_offset_norm_reads_new_weights_in_a_graph():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    with set_current_vllm_config(VllmConfig()):
        norm = GemmaRMSNorm(2560).to(CUDA, torch.bfloat16)
    tuning.fuse_offset_norms(norm)
    x, residual = torch.randn(2, 32, 2560, device=CUDA).bfloat16()
    norm(x, residual)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = norm(x, residual)

    norm.weight.normal_()
    graph.replay()

    torch.testing.assert_close(found, norm.forward_native(x, residual), rtol=0.02, atol=1e-3)

"""Flash's decoding kernels in vLLM's engine, through Triton's interpreter."""

from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.sample import penalties
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from flash.engines.vllm import strides, tuned_worker
from flash.engines.vllm.decoding import layers, operations, sampling
from tests import decoding, tiny
from tests.engines.with_vllm.test_engine import REWARD, SMALL, take_two_steps

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def trained(make_job, project, monkeypatch):
    monkeypatch.setattr(tuned_worker, "fuse_decoding", layers.fuse_decoding)
    monkeypatch.setattr(strides, "draw", Mock(wraps=sampling.draw))
    for name, value in {"CHECKED_TOKENS": 3, "LEAST_PROGRAMS": 1, "LEAST_ROWS": 0}.items():
        monkeypatch.setattr(layers, name, value)
    monkeypatch.setattr(operations, "MOST_SPLITS", 2)

    def run(family, *settings):
        model = tiny.save_model(project / family, family, **SIZES)
        (project / "environment.py").write_text(REWARD)
        brief = ("rollout.max_completion_tokens=3", "data.eval=null")
        job = make_job(f"model={model}", *SMALL, *brief, *settings)
        _, steps = take_two_steps(job, model, monkeypatch)
        assert all(line["rollout_kl"] < 0.002 for line in steps)
        return job.run.events_file.read_text()

    return run


@pytest.mark.parametrize(("family", "merges"), [("qwen3", True), ("llama", False)])
def test_the_engine_samples_what_the_trainer_computes(trained, monkeypatch, family, merges):
    # vLLM's own warm-up runs too, and must not reach an option that Flash never sets.
    monkeypatch.setattr(gpu_worker, "warmup_kernels", warmup.warmup_kernels)
    monkeypatch.setattr(StructuredOutputsWorker, "apply_grammar_bitmask", Mock())
    monkeypatch.setattr(penalties, "apply_penalties", Mock(side_effect=AssertionError))
    for name in ("attention", "product"):
        monkeypatch.setattr(operations, name, Mock(wraps=getattr(operations, name)))

    events = trained(family, f"engine.merge_adapter={merges}")

    assert "fused_decoding" not in events and operations.attention.call_count > 4
    assert operations.product.called == merges and strides.draw.called


def test_a_wrong_kernel_is_left_out_with_a_warning(trained, monkeypatch):
    sound = operations.attention
    wrong = Mock(side_effect=lambda *given: sound(*given).flip(0))
    monkeypatch.setattr(operations, "attention", wrong)

    assert "with engine.fused_decoding, a layer's output is" in trained("qwen2")
    assert wrong.call_count == 1


@pytest.mark.parametrize(("group", "has_norms"), [(1, False), (3, True)])
def test_attention_reads_each_sequences_own_pages(group, has_norms):
    assert decoding.attention_error([70, 1, 17, 0], 2, group, 64, has_norms, "cpu") < 0.02


def test_products_and_their_norm_are_torchs():
    assert max(decoding.product_errors(3, 64, 384, "cpu")) < 0.02


@triton.jit
def uniforms(seeds, positions, out, ROWS: tl.constexpr):
    row = tl.arange(0, ROWS)
    first, second, _, _ = tl.rand4x(tl.load(seeds + row), tl.load(positions + row).to(tl.int32))
    tl.store(out + row, first)
    tl.store(out + ROWS + row, second)


def test_a_token_is_drawn_by_its_share_at_the_rows_temperature(monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK", 16)
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(16, 80, generator=random)
    logits[:, 16:32] = logits[:, 75:] = -torch.inf
    temperatures = torch.tensor([0.0, 0.3, 1.0, 2.0] * 4)
    seeds, positions = torch.randint(-(2**62), 2**62, (16,), generator=random), torch.arange(16)
    uniforms[(1,)](seeds, positions, drawn := torch.empty(2, 16, 1), 16)

    tokens, logprobs = sampling.draw(logits[:, :77], temperatures, seeds, positions)

    shares = (logits / temperatures.clamp(1e-6)[:, None]).softmax(1).view(16, 5, 16)
    block = torch.searchsorted(shares.sum(2).cumsum(1), drawn[0])[:, 0]
    within = shares[range(16), block].cumsum(1)
    expected = 16 * block + torch.searchsorted(within, drawn[1] * within[:, -1:])[:, 0]
    assert tokens.tolist() == expected.tolist() and len(set(block.tolist())) > 2
    torch.testing.assert_close(logprobs, logits.log_softmax(1)[range(16), tokens])


def test_a_merged_weight_is_right_on_average():
    unchanged, kept = decoding.merge_figures(70, 200, 20, "cpu")
    assert unchanged and kept == pytest.approx(1, abs=0.1)

"""Flash's decoding kernels in vLLM's engine, through Triton's interpreter."""

from unittest.mock import Mock

import pytest

from flash.engines.vllm import tuned_worker
from flash.engines.vllm.decoding import layers, operations
from tests import decoding, tiny
from tests.engines.with_vllm.test_engine import REWARD, SMALL, take_two_steps

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def trained(make_job, project, monkeypatch):
    monkeypatch.setattr(tuned_worker, "fuse_decoding", layers.fuse_decoding)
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
    for name in ("attention", "product"):
        monkeypatch.setattr(operations, name, Mock(wraps=getattr(operations, name)))

    events = trained(family, f"engine.merge_adapter={merges}")

    assert "fused_decoding" not in events and operations.attention.call_count > 4
    assert operations.product.called == merges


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


def test_a_merged_weight_is_right_on_average():
    unchanged, kept = decoding.merge_figures(70, 200, 20, "cpu")
    assert unchanged and kept == pytest.approx(1, abs=0.1)

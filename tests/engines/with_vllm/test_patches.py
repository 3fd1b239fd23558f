"""Each patch, on the code that it changes. test_engine.py runs those that tune the worker."""

import sys
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.lora import model_manager
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.transformers.base import Base
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.worker.gpu.sample import logprob, sampler
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from flash.engines import patches
from flash.engines.vllm import tuning
from flash.engines.vllm.prepare import prepare_vllm
from flash.errors import RunError
from tests import tiny

FLA = "model_executor.layers.fla.ops"
FAMILIES = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": tiny.PADDED_VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {"num_local_experts": 4},
    "qwen3_5_text": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_vllm_loads_what_transformers_saved(family, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, family, tiny.FAMILIES.get(family, FAMILIES[family]))
    folder = str(tiny.save_model(tmp_path / family, family))
    prepare_vllm(folder)
    config = EngineArgs(folder, max_model_len=64, enforce_eager=True).create_engine_config()

    with set_current_vllm_config(config):
        destroy_model_parallel()
        init_worker_distributed_environment(config, 0, f"file://{tmp_path}/group", 0, "gloo")
        # It refuses a checkpoint that leaves any weight out.
        model = get_model(vllm_config=config)

    assert "qkv_proj" in model_manager.process_packed_modules_mapping(model, force_2d_moe=False)


def test_the_wider_kernel_gives_the_same_logprobs():
    logits, tokens = torch.randn(3, 300), torch.tensor([0, 7, 299])
    tuning.widen_logprob_kernel()

    found = logprob.compute_topk_logprobs(logits, 0, tokens).logprobs

    torch.testing.assert_close(found, logits.log_softmax(1).gather(1, tokens[:, None]))


def test_the_sampler_gives_the_same_logprobs_without_ranks():
    logits, tokens = torch.randn(3, 300), torch.tensor([0, 7, 299])
    tuning.skip_token_ranks()

    for count in (0, 2):
        found = sampler.compute_topk_logprobs(logits, count, tokens, None, max_per_req_token_ids=0)

        assert found.logprob_token_ids.shape == (3, 1 + count)
        torch.testing.assert_close(found.logprobs[:, 0], logits.log_softmax(1)[range(3), tokens])


@torch.no_grad()
def test_a_fused_offset_norm_gives_the_same_with_weights_that_come_later():
    with set_current_vllm_config(VllmConfig()):
        norm = GemmaRMSNorm(24)
    tuning.fuse_offset_norms(norm)
    norm.weight.data, (x, residual) = torch.randn(24), torch.randn(2, 5, 3, 48)[..., :24]

    assert "forward" in vars(norm)
    for inputs in ((x,), (x, residual)):
        torch.testing.assert_close(norm(*inputs), norm.forward_native(*inputs))


def test_each_gated_delta_kernel_is_left_one_of_its_configurations():
    kernels = [resolve_name(f"vllm.{FLA}.{path}") for path in tuning.DELTA_KERNELS]
    offered = [kernel.fn.configs for kernel in kernels]

    tuning.skip_delta_autotuning()

    for kernel, configs in zip(kernels, offered, strict=True):
        assert len(configs) > len(kernel.fn.configs) == 1 and kernel.fn.configs[0] in configs


def test_vllm_no_longer_finds_an_installed_flashinfer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(__spec__="installed"))
    monkeypatch.setattr("vllm.utils.flashinfer.has_flashinfer_cubin", lambda: True)
    has_flashinfer.cache_clear()
    assert has_flashinfer()

    patches.hide_flashinfer()

    assert not has_flashinfer()


def test_the_trainers_classes_are_not_rewritten():
    class Decoder(torch.nn.Module):
        pass

    patches.keep_transformers_classes()
    Base._decorate_cls_for_torch_compile(None, cls=Decoder)

    assert Decoder.__bases__ == (torch.nn.Module,)


@pytest.mark.parametrize(
    ("patch", "target"),
    [
        (tuning.widen_logprob_kernel, "v1.worker.gpu.sample.logprob.compute_topk_logprobs"),
        (tuning.skip_token_ranks, "v1.worker.gpu.sample.logprob.compute_topk_logprobs"),
        (tuning.prefer_newer_runner, "config.VllmConfig._is_default_v2_model_runner_model"),
        (tuning.skip_delta_autotuning, f"{FLA}.chunk_o.chunk_fwd_kernel_o"),
        (tuning.warm_up_plain_sampling, "v1.worker.gpu.warmup.warmup_kernels"),
        (patches.hide_flashinfer, "utils.flashinfer.has_flashinfer"),
        (patches.leave_experts_unadapted, "lora.model_manager.LoRAModelManager.__init__"),
        (patches.count_whole_images, "MODELS.idefics3.Idefics3ProcessingInfo.get_num_patches"),
        (patches.find_gpt_oss_experts, "MODELS.gpt_oss.GptOssModel._load_weights_other"),
        (patches.excuse_unused_gemma4_norms, "MODELS.gemma4.Gemma4Attention.__init__"),
    ],
)
def test_a_patch_refuses_a_target_that_has_changed(patch, target, monkeypatch):
    monkeypatch.setattr(f"vllm.{target.replace('MODELS', 'model_executor.models')}", lambda: None)

    with pytest.raises(RunError, match=r"This vLLM .* differently .* requirements/gpu\.txt"):
        getattr(patch, "__wrapped__", patch)()

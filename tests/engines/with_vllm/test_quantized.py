"""vLLM reads a quantised copy. Its kernels need a card, so plain products stand in for them."""

from unittest.mock import Mock

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch.nn.functional import linear
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a16_fp8 as fp8_scheme,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16 as int4_scheme,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability

from flash.backends.verl.child.__main__ import start_colocated
from flash.models.tokenizer import load_chat
from flash.runs.events import EVENTS_VARIABLE, Events
from flash.training.loop import train
from tests import quantized
from tests.engines.with_vllm.test_engine import REWARD, SMALL


class PlainKernel:
    def __init__(self, *_, **__):
        pass

    def process_weights_after_loading(self, layer):
        if hasattr(layer, "weight_packed"):
            size = (layer.output_size_per_partition, layer.input_size_per_partition)
            codes, scales = unpack_from_int32(layer.weight_packed.data, 4, size), layer.weight_scale
            if hasattr(layer, "weight_zero_point"):
                zeros = unpack_from_int32(layer.weight_zero_point.data, 4, scales.shape, 0)
                codes = codes - zeros.repeat_interleave(size[1] // zeros.shape[1], 1)
        elif hasattr(layer, "weight_scale_inv"):
            codes, scales = layer.weight, layer.weight_scale_inv
        else:
            codes, scales = layer.weight.T, layer.weight_scale
        block = torch.ones(len(codes) // len(scales), codes.shape[1] // scales.shape[1])
        self.weight = (codes.float() * torch.kron(scales.data.float(), block)).bfloat16()

    def apply_weights(self, layer, inputs, bias):
        return linear(inputs, self.weight, bias)


def chosen_on(capability, choose, monkeypatch):
    """What vLLM's own choice would be, on a card."""
    with monkeypatch.context() as card:
        card.setattr(type(current_platform), "_enum", PlatformEnum.CUDA)
        own = classmethod(lambda *_, **__: DeviceCapability(*capability))
        card.setattr(type(current_platform), "get_device_capability", own)
        return choose()


@pytest.mark.parametrize("name", ["4bit", "fp8", "awq", "fp8-block"])
def test_vllm_samples_from_the_trainers_values(make_job, project, monkeypatch, name):
    is_own, model = name in ("4bit", "fp8"), project / "model"
    quantized.save_model(model) if is_own else quantized.save_published(model, name)
    (project / "environment.py").write_text(REWARD)
    monkeypatch.setenv("VLLM_TEST_FORCE_FP8_MARLIN", "0")
    monkeypatch.setattr(int4_scheme, "choose_mp_linear_kernel", int4 := Mock())
    monkeypatch.setattr(fp8_scheme, "init_wfp8_a16_linear_kernel", fp8 := Mock())
    int4.return_value = fp8.side_effect = PlainKernel
    asked = f"quantization={name if is_own else 'none'}"
    fused = ("engine.fused_layers=true", "engine.offload_trainer=true")
    job = make_job(f"model={model}", asked, *SMALL, *fused, "engine.enforce_eager=true")
    monkeypatch.setenv(EVENTS_VARIABLE, str(job.run.events_file))
    events = Events(job.run.events_file)

    backend = start_colocated(job, events, load_chat(model, job.config))
    train(job, lambda _: backend, events)

    steps = [line for line in job.run.metrics() if "loss" in line]
    assert len(steps) == 2 and steps[0]["grad_norm"] > 0
    assert all(line["rollout_kl"] < 0.0005 for line in steps)
    assert backend._server.engine.list_loras()
    for card in ((8, 0), (8, 6), (8, 9), (9, 0), (12, 0)):
        if "fp8" in name:
            kernel = chosen_on(
                card,
                lambda: kernels.init_wfp8_a16_linear_kernel(**fp8.call_args.kwargs),
                monkeypatch,
            )
            assert type(kernel).__name__ == "MarlinFP8ScaledMMLinearKernel"
        else:
            kernel = chosen_on(
                card, lambda: kernels.choose_mp_linear_kernel(*int4.call_args.args), monkeypatch
            )
            assert kernel.__name__ == ("Machete" if card == (9, 0) else "Marlin") + "LinearKernel"


def test_the_test_checkpoints_are_packed_as_vllm_packs_them():
    codes = torch.randint(16, (32, 16))
    assert torch.equal(quantized.pack_awq(codes), awq_pack(codes, 4, 32, 16))
    assert torch.equal(quantized.pack_gptq(codes), gptq_pack(codes, 4, 32, 16))

"""Quantised bases: their values, their layers, and what is refused."""

import shutil
from zlib import crc32

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from flash.config.schema import LoraConfig
from flash.errors import InputError
from flash.models.adapted import AdaptedModel, load_base
from flash.models.facts import PLAIN_FAMILIES
from flash.models.fused.layers import fuse
from flash.models.lora import resolve_adapter
from flash.models.quantized import convert
from flash.models.quantized.choice import linear_layers
from flash.models.quantized.loading import dequantize
from flash.models.quantized.scheme import OWN_SCHEMES
from flash.models.quantized.values import round_weight
from flash.models.shape import build_skeleton
from tests import quantized, tiny
from tests.quantized import chosen

TOKENS = torch.arange(5, 25)[None]
both_formats = pytest.mark.parametrize("name", OWN_SCHEMES)


def loaded(folder, wanted="none", dtype=torch.float32):
    return load_base(chosen(folder, wanted)[1].write(), dtype, False)


def replace_tensor(folder, part, value):
    path = folder / "model.safetensors"
    tensors = load_file(path) | {f"model.layers.0.mlp.up_proj.{part}": value}
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return quantized.save_model(tmp_path_factory.mktemp("plain"), attention_bias=True)


@pytest.mark.parametrize("name, most_error", [("4bit", 0.1), ("fp8", 0.03)])
def test_the_trainer_holds_what_the_library_reads_from_the_copy(model, name, most_error):
    shape, copy = chosen(model, name)
    ours = linear_layers(load_base(copy.write(), torch.bfloat16, False))
    theirs = AutoModelForCausalLM.from_pretrained(copy.folder)
    theirs(TOKENS)  # The library dequantises on the first pass.
    original = load_file(model / "model.safetensors")

    assert len(ours) == 7
    for key, layer in ours.items():
        assert torch.equal(layer.dequantized(torch.bfloat16), theirs.get_submodule(key).weight)
        error = layer.dequantized(torch.float32) - original[f"{key}.weight"]
        assert 0 < error.norm() < most_error * original[f"{key}.weight"].norm()
    held = sum(layer.weight.nbytes + layer.scales.nbytes for layer in ours.values())
    assert shape.quantized_bytes == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize("name, expected", [("4bit", 265124886), ("fp8", 1839093631)])
def test_the_rounding_that_stored_adapters_were_trained_on_never_changes(name, expected):
    weight = ((torch.arange(512) * 7919 % 1009 - 500) / 4096).view(4, 128)
    weight[0] = 0
    codes, scales, _ = round_weight(weight, OWN_SCHEMES[name])
    assert not codes[0].float().any()
    assert crc32(codes.float().numpy().tobytes() + scales.numpy().tobytes()) == expected


@pytest.mark.parametrize("name", quantized.FORMATS)
def test_a_published_checkpoint_keeps_its_values(tmp_path, name):
    expected = quantized.save_published(tmp_path, name)
    layers = linear_layers(loaded(tmp_path))

    assert layers.keys() == expected.keys()
    for key, layer in layers.items():
        assert torch.equal(layer.dequantized(torch.bfloat16), expected[key].bfloat16())


@pytest.mark.parametrize("name", quantized.BITSANDBYTES)
def test_bitsandbytes_values_are_kept_unless_a_format_is_asked_for(tmp_path, name):
    expected = quantized.save_published(tmp_path, name)
    shape = chosen(tmp_path)[0]
    assert not shape.is_quantized and shape.decoded_from == name.replace("bnb-", "bitsandbytes ")
    plain = linear_layers(loaded(tmp_path))
    assert plain.keys() == expected.keys()
    for key, layer in plain.items():
        assert torch.equal(layer.weight, expected[key].bfloat16().float())

    for wanted, most_error in (("fp8", 0.04), ("4bit", 0.13)):
        for key, layer in linear_layers(loaded(tmp_path, wanted)).items():
            error = layer.dequantized(torch.float32) - expected[key]
            assert 0 < error.norm() < most_error * expected[key].norm()


_STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    "name, part, value, message",
    [
        ("bnb-nf4", "weight.nested_absmax", None, "has no nested_absmax"),
        ("bnb-nf4", "weight.nested_absmax", torch.ones(1), "scales that do not match"),
        ("bnb-nf4", "weight.nested_absmax", torch.full((2,), torch.inf), "not finite"),
        ("bnb-nf4", _STATE, torch.ones(9).byte(), "damaged"),
        ("bnb-nf4", _STATE, quantized.as_bytes({"blocksize": 64}), "scales that do not match"),
        ("bnb-int8", "weight_format", torch.tensor(2).byte(), "leave out its .*weight_format"),
        ("bnb-int8", "weight", torch.ones(256, 64).char(), "not of the size"),
    ],
)
def test_damaged_bitsandbytes_tensors_are_refused(tmp_path, name, part, value, message):
    quantized.save_published(tmp_path, name)
    replace_tensor(tmp_path, part, value)
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_each_family_computes_what_transformers_does_with_those_values(
    tmp_path, family, monkeypatch
):
    monkeypatch.setattr(convert, "SHARD_BYTES", 50_000)
    ours = loaded(quantized.save_model(tmp_path, family), "4bit")
    plain = load_base(tmp_path, torch.float32, False)
    for weight in plain.parameters():
        weight.data = weight.data.bfloat16().float()
    for key, layer in linear_layers(ours).items():
        plain.get_submodule(key).weight.data = layer.dequantized(torch.float32)

    torch.testing.assert_close(ours(TOKENS).logits, plain(TOKENS).logits)
    assert ours.num_parameters() < plain.num_parameters()


@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["peft", "fused", "checkpointed"])
def test_gradients_are_a_plain_models_and_no_weight_is_kept_for_them(model, name, dtype, way):
    spec = resolve_adapter(build_skeleton(model, False), LoraConfig(rank=4))

    def gradient(base):
        adapted, kept = AdaptedModel(base, spec, 0, "base"), []
        for weight in adapted.weights.values():
            assert weight.dtype == torch.float32
            weight.data.normal_(std=0.05)
        if way == "fused":
            assert len(fuse(base, False)) == 7
        if way == "checkpointed":
            base.train().gradient_checkpointing_enable({"use_reentrant": False})
        keeping = torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t) or t, lambda t: t
        )
        with adapted.autocast(), keeping:
            loss = base(TOKENS, labels=TOKENS, use_cache=False).loss
        loss.backward()
        weights = [one for one in kept if sorted(one.shape) == [128, 256]]
        return torch.cat([weight.grad.flatten() for weight in adapted.weights.values()]), weights

    dequantize(plain := loaded(model, name, dtype), dtype)
    (found, kept), (expected, usual) = gradient(loaded(model, name, dtype)), gradient(plain)

    assert (found - expected).norm() < (1e-5 if dtype == torch.float32 else 0.02) * expected.norm()
    assert not kept and (usual or way != "peft")


def test_a_copy_is_reused_until_it_is_damaged_or_the_model_changes(model, tmp_path):
    shutil.copytree(model, source := tmp_path / "model")
    (shard,) = chosen(source, "4bit")[1].write().glob("*.safetensors")
    whole, written = shard.read_bytes(), shard.stat().st_mtime_ns
    assert chosen(source, "4bit")[1].write() == shard.parent
    assert shard.stat().st_mtime_ns == written

    shard.write_bytes(whole[:-100])
    chosen(source, "4bit")[1].write()
    assert shard.read_bytes() == whole

    quantized.save_model(source, seed=1, attention_bias=True)
    assert (chosen(source, "4bit")[1].write() / shard.name).read_bytes() != whole


def test_a_cache_that_cannot_be_written_is_explained(model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLASH_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(InputError, match="set FLASH_CACHE_DIR"):
        loaded(model, "fp8")


def _compressed(layout="pack-quantized", **changes):
    groups = {"group_0": {"weights": quantized.COMPRESSED["w4a16"] | changes}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": False}, "by bitsandbytes"),
        ({"quant_method": "hqq"}, "by hqq with a format"),
        ({"quant_method": "awq"}, "incomplete"),
        (quantized.OTHERS["awq"] | {"version": "GEMV"}, "gemv layout"),
        (quantized.OTHERS["gptq"] | {"desc_act": True}, "desc_act"),
        (quantized.OTHERS["gptq"] | {"bits": 8}, "8-bit integers"),
        (quantized.OTHERS["gptq"] | {"group_size": -1}, "group size of -1"),
        (quantized.OTHERS["gptq"] | {"checkpoint_format": "gptq_v2"}, "gptq_v2"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "blocks of"),
        (_compressed(actorder="group"), "actorder"),
        (_compressed("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (_compressed() | {"transform_config": {"config_groups": {}}}, "rotated"),
    ],
)
def test_other_published_formats_are_refused_by_name(model, tmp_path, settings, message):
    shutil.copy(model / "config.json", tmp_path)
    quantized.edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(InputError, match=f"{message}.*quantization=4bit"):
        chosen(tmp_path)


@pytest.mark.parametrize(
    "family, message",
    [("qwen2_moe", "experts"), ("gpt2", "family is gpt2"), ("llama", "is 32 x 32, which does not")],
)
def test_a_model_that_cannot_be_quantised_is_refused_only_if_asked(tmp_path, family, message):
    shape, copy = chosen(tiny.save_model(tmp_path, family))
    assert copy is None and not shape.quantizable_parameters
    with pytest.raises(InputError, match=f"{message}.*Remove quantization"):
        chosen(tmp_path, "4bit")


@pytest.mark.parametrize(
    "part, value, message",
    [
        ("qweight", None, "has no qweight"),
        ("g_idx", torch.arange(128).int() % 2, "leave out its .*g_idx"),
        ("bias", torch.ones(256), "leave out its .*bias"),
        ("qzeros", torch.zeros(2, 32).int(), "has zero points"),
        ("scales", torch.full((2, 256), torch.nan), "not finite"),
        ("scales", torch.ones(4, 256), "not of the size"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, part, value, message):
    quantized.save_published(tmp_path, "gptq")
    replace_tensor(tmp_path, part, value)
    copy = chosen(tmp_path)[1]

    with pytest.raises(InputError, match=message):
        copy.write()
    assert not any(path.is_dir() for path in copy.folder.parent.glob(f"{copy.folder.name}*"))
    with pytest.raises(InputError, match="already quantized to 4bit"):
        chosen(tmp_path, "fp8")

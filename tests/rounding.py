"""Measures what bfloat16 does to a small update, on any device."""

import peft
import torch


def small_update_kept(forward, tokens=4096, sizes=(32, 32), bias=False, device="cpu"):
    """The share of an update far under bfloat16's precision that reaches a layer's output."""
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(*sizes, bias, device, torch.bfloat16))
    peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules=["0"]))
    layer, inputs = base[0], torch.randn(tokens, sizes[0], device=device).bfloat16()
    down, up = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, cache_enabled=False):
        before = forward(layer, inputs).float()
        up.normal_(std=3e-5)
        change = forward(layer, inputs).float() - before
    exact = inputs.float() @ (up @ down).T * layer.scaling["default"]
    return float((change * exact).sum() / exact.square().sum())

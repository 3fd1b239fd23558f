"""Loads a quantised copy into a transformers model, and turns that back into a plain one."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig

from flash.models.quantized.cache import weight_files
from flash.models.quantized.choice import linear_layers
from flash.models.quantized.linear import QuantizedLinear


def load_quantized(
    folder: Path, config: Any, dtype: torch.dtype, device: torch.device | None
) -> Any:
    """transformers' own loader would dequantise the whole model before its first pass."""
    del config.quantization_config
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for path in weight_files(folder):
        for name, tensor in load_file(path).items():
            module, _, part = name.rpartition(".")
            stored[module][part] = tensor
    for name, layer in linear_layers(model).items():
        model.set_submodule(name, QuantizedLinear(layer, stored.pop(name)))
    for name, parts in stored.items():
        plain = {part: tensor.to(dtype) for part, tensor in parts.items()}
        model.get_submodule(name).load_state_dict(plain, assign=True)
    model.tie_weights()
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.to(device or "cpu").eval()


def dequantize(model: Any, dtype: torch.dtype) -> None:
    for name, layer in linear_layers(model).items():
        if isinstance(layer, QuantizedLinear):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight, plain.bias = nn.Parameter(layer.dequantized(dtype)), layer.bias
            model.set_submodule(name, plain)

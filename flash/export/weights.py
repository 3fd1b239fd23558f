"""Writes an adapter's or a merged model's files."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from flash.config.schema import RunConfig
from flash.data.tokenizer_folder import tokenizer_folder
from flash.launch.base_model import Base
from flash.models.adapted import load_base
from flash.models.adapter_spec import CONFIG_FILE, TEMPLATE_FILE, WEIGHTS_FILE
from flash.models.merge import round_at_random
from flash.models.quantized.loading import dequantize

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_COMPANIONS = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "*_tokens*.json"),
    *("chat_template.*", "*process*config.json", "*.py", "LICENSE*", "NOTICE*", "tekken.json"),
)


def stored_dtype(folder: Path) -> torch.dtype:
    """The narrowest format that holds a checkpoint's weights exactly."""
    found = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = {name for name in found if name.startswith(("F", "BF")) and "F8" not in name}
    narrow = {"BF16": torch.bfloat16, "F16": torch.float16}
    return narrow.get(floats.pop(), torch.float32) if len(floats) == 1 else torch.float32


def write_adapter(base: Base, config: RunConfig, folder: Path) -> None:
    assert base.adapter.init_from
    source = Path(base.adapter.init_from)
    shutil.copyfile(source / WEIGHTS_FILE, folder / WEIGHTS_FILE)
    saved = json.loads((source / CONFIG_FILE).read_bytes())
    saved |= {"base_model_name_or_path": config.model, "revision": base.adapter.base_revision}
    (folder / CONFIG_FILE).write_text(json.dumps(saved, indent=2) + "\n")


@torch.no_grad()
def write_merged(base: Base, config: RunConfig, folder: Path, dtype: torch.dtype) -> None:
    assert base.adapter.init_from
    model = load_base(base.folder, dtype, config.trust_remote_code)
    if base.shape.is_quantized:
        dequantize(model, dtype)
    factors = load_file(Path(base.adapter.init_from, WEIGHTS_FILE))
    scale, random = base.adapter.alpha / base.adapter.rank, torch.Generator().manual_seed(0)
    for name in (key.removesuffix(_DOWN) for key in factors if key.endswith(_DOWN)):
        layer = model.get_submodule(name.removeprefix("base_model.model."))
        change = scale * factors[name + _UP].float() @ factors[name + _DOWN].float()
        exact = layer.weight.float() + (change.T if isinstance(layer, Conv1D) else change)
        # Assigned, not copied into, since the weight may be a view of the base's file.
        layer.weight.data = (
            round_at_random(exact, random) if dtype == torch.bfloat16 else exact.to(dtype)
        )
    # A base model's own config may not list the token that ends a turn.
    model.generation_config.eos_token_id = base.end_tokens or None
    if base.shape.mxfp4_parameters:
        _save_with_mxfp4_experts(model, base.folder, folder)
    else:
        model.save_pretrained(folder)


def _save_with_mxfp4_experts(model: Any, base_folder: Path, folder: Path) -> None:
    """They were not adapted, so they stay as published, at a quarter of the size."""
    weights = model.state_dict()
    for path in base_folder.glob("*.safetensors"):
        stored = load_file(path)
        for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
            del weights[name]
        weights |= {name: one for name, one in stored.items() if one.dtype == torch.uint8}
    model.config.quantization_config = AutoConfig.from_pretrained(base_folder).quantization_config
    model.save_pretrained(folder, state_dict=weights, save_original_format=False)


def write_tokenizer(base: Base, folder: Path) -> None:
    """The base's own files, which older tools read too, and a processor's template survives."""
    sources = (tokenizer_folder(base.folder), base.folder)
    for path in (path for one in sources for names in _COMPANIONS for path in one.glob(names)):
        if path.is_file() and not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)
    settings = folder / "tokenizer_config.json"
    if not (settings.is_file() and b"tokenizer_class" in settings.read_bytes()):
        # Only the model's config tells its class, and an adapter comes without that.
        base.chat.tokenizer.save_pretrained(folder)
    if template := base.missing_template:
        (folder / TEMPLATE_FILE).write_text(template, "utf-8")
        (folder / "chat_template.json").unlink(missing_ok=True)  # A processor would prefer it.

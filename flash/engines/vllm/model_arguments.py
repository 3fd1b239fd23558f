"""What vLLM is told about the model and its adapter, in training and in serving alike."""

from pathlib import Path
from typing import Any

from flash.data.tokenizer_folder import tokenizer_folder
from flash.models.adapter_spec import AdapterSpec

# With "auto", a Mistral folder's second copy of the weights wins, under other names.
LOAD_FORMAT = "hf"
SHARES_WEIGHTS, FUSES_DECODING = "flash_shares_weights", "flash_fuses_decoding"
"""In vLLM's additional_config."""


def model_arguments(folder: Path, adapter: AdapterSpec | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "config_format": "hf",
        "tokenizer_mode": "hf",
        # The default on Hopper is FlashInfer's, which nvcc must first build.
        "gdn_prefill_backend": "triton",
    }
    if (tokenizer := tokenizer_folder(folder)) != folder:
        arguments["tokenizer"] = str(tokenizer)
    if adapter:
        # vLLM would otherwise keep an empty adapter for every layer, each expert included.
        arguments["lora_target_modules"] = sorted({t.rpartition(".")[2] for t in adapter.targets})
    return arguments

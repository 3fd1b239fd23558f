"""Readies vLLM for this machine and model. Each process that builds an engine or a model does."""

import json
import os
from pathlib import Path

from flash.engines import patches
from flash.hardware.toolkit import can_use_flashinfer, has_toolkit, path_with_scripts


def prepare_vllm(model_folder: str) -> None:
    os.environ["PATH"] = path_with_scripts()
    if not has_toolkit():
        os.environ["VLLM_USE_DEEP_GEMM"] = "0"
    if not can_use_flashinfer():
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        patches.hide_flashinfer()
    patches.leave_experts_unadapted()
    config = json.loads(Path(model_folder, "config.json").read_bytes())
    if (config.get("quantization_config") or {}).get("quant_method") == "compressed-tensors":
        # Only Marlin runs FP8 weights under bfloat16 activations, and from compute capability
        # 8.9 on, vLLM refuses it without this.
        os.environ["VLLM_TEST_FORCE_FP8_MARLIN"] = "1"
        # It would quantise the activations, which the trainer does not.
        os.environ.pop("VLLM_MARLIN_INPUT_DTYPE", None)
        patches.accept_weight_only_fp8_blocks()
    # Only the model's own patch, since importing another's code takes time.
    family = config.get("model_type")
    if family == "gpt_oss":
        patches.find_gpt_oss_experts()
    elif family in ("gemma4", "gemma4_text"):
        patches.excuse_unused_gemma4_norms()
    elif family in ("qwen3_5_text", "qwen3_5_moe_text"):
        from flash.engines.vllm import qwen3_5_text

        qwen3_5_text.register()

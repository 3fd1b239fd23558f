"""Qwen3.5 without its vision tower, as transformers saves a text-only fine-tune.

vLLM has these layers, but registers them only as a part of the whole model. Remove this module
once its registry lists the two classes below.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models import ModelRegistry, qwen3_5
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.model_executor.models.utils import WeightsMapper

_WHOLE = qwen3_5.Qwen3_5ForConditionalGeneration


class _TextOnly:
    is_hybrid = supports_mrope = True
    hf_to_vllm_mapper = WeightsMapper(orig_to_new_prefix={"model.language_model.": "model."})
    get_mamba_state_dtype_from_config = _WHOLE.get_mamba_state_dtype_from_config
    get_mamba_state_shape_from_config = _WHOLE.get_mamba_state_shape_from_config
    get_mamba_state_copy_func = _WHOLE.get_mamba_state_copy_func

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: Any
    ) -> tuple[Tensor, int]:
        """Text has the same position on each axis."""
        return torch.arange(len(input_tokens)).repeat(3, 1), 0

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return super().load_weights(self.hf_to_vllm_mapper.apply(weights))  # type: ignore[misc]


class Qwen3_5ForCausalLM(_TextOnly, qwen3_5.Qwen3_5ForCausalLM):
    pass


class Qwen3_5MoeForCausalLM(_TextOnly, qwen3_5.Qwen3_5MoeForCausalLM):
    pass


def register() -> None:
    for model in (Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
        MODELS_CONFIG_MAP[model.__name__] = MODELS_CONFIG_MAP[_WHOLE.__name__]

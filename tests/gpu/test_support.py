"""What the planner says of vLLM's models, against vLLM. This needs vLLM, but no GPU."""

import transformers
from transformers.models.auto import modeling_auto

from flash.plan.support import NATIVE_ONLY, WITHOUT_LORA


def test_the_lists_of_architectures_are_those_of_the_pinned_registry():
    from vllm.model_executor.models import ModelRegistry, supports_lora

    from flash.engines.vllm import qwen3_5_text

    qwen3_5_text.register()
    trainable = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    known = {name: model for name, model in ModelRegistry.models.items() if name in trainable}

    native_only = {n for n in known if not getattr(transformers, n).is_backend_compatible()}
    without_lora = {n for n, model in known.items() if not supports_lora(model.load_model_cls())}

    assert (native_only, without_lora) == (NATIVE_ONLY, WITHOUT_LORA)

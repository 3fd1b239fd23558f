"""OLMo 3 stretches its rotary positions only in the layers with full attention.

transformers 5.9 stretches them in the sliding layers too, unlike its 4.57 and 5.17, and vLLM.
Remove this once the least version of transformers has the fix.
"""

import copy
from typing import Any


def restore_sliding_rotary(language: Any) -> None:
    config = language.config
    # Later versions have a section for each kind of layer, and no type at this level.
    if config.rope_parameters.get("rope_type", "default") == "default":
        return
    decoder, plain = language.get_decoder(), copy.copy(config)
    plain.rope_parameters = config.rope_parameters | {"rope_type": "default"}
    rotary = type(decoder.rotary_emb)(plain, decoder.rotary_emb.inv_freq.device)
    decoder.sliding_rotary_emb = rotary

    def unstretch(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"position_embeddings": rotary(args[0], kwargs["position_ids"])}

    for kind, layer in zip(config.layer_types, decoder.layers, strict=True):
        if kind == "sliding_attention":
            layer.register_forward_pre_hook(unstretch, with_kwargs=True)

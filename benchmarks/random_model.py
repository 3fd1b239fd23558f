"""Writes a model of a real shape with random weights, for measuring speed and memory.

python -m benchmarks.random_model dense-4b FOLDER TOKENIZER
"""

import sys

import torch
import transformers

from flash.models.shape import model_class

_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "tie_word_embeddings": True}
_DENSE = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
}
_HYBRID = _DENSE | {
    "vocab_size": 248_320,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
SHAPES = {
    "dense-4b": ("qwen3", _DENSE),
    # vLLM knows this family only as it is published, with a vision tower. This one is a token.
    "hybrid-4b": (
        "qwen3_5",
        {"text_config": _HYBRID | _IDS, "vision_config": {"depth": 1, "out_hidden_size": 2560}},
    ),
}


def main(shape: str, folder: str, tokenizer: str) -> None:
    family, sizes = SHAPES[shape]
    config = transformers.AutoConfig.for_model(family, **sizes, **_IDS)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = model_class(config).from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])

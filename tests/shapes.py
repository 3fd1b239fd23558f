"""Configs with the sizes of real models, for planning without weights."""

from functools import cache
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from flash.config.schema import LoraConfig
from flash.models.lora import resolve_adapter
from flash.models.shape import build_skeleton, read_shape


def _hybrid(layers, **sizes):
    return sizes | {
        "vocab_size": 248_320,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "num_attention_heads": 16,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "max_position_embeddings": 65_536,
    }


def _dense(vocab, hidden, mlp, layers, heads, kv_heads, head_dim, tied):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 262_144,
    }


_HYBRID_4B = _hybrid(
    32, hidden_size=2560, intermediate_size=9216, num_key_value_heads=4, tie_word_embeddings=True
)
CONFIGS = {
    "small": ("llama", _dense(49_152, 576, 1536, 30, 9, 3, 64, True)),
    "dense-4b": ("qwen3", _dense(151_936, 2560, 9728, 36, 32, 8, 128, True)),
    "dense-8b": ("llama", _dense(128_256, 4096, 14_336, 32, 32, 8, 128, False)),
    "dense-70b": ("llama", _dense(128_256, 8192, 28_672, 80, 64, 8, 128, False)),
    "hybrid-4b": ("qwen3_5_text", _HYBRID_4B),
    "hybrid-4b-vision": ("qwen3_5", {"text_config": _HYBRID_4B, "tie_word_embeddings": True}),
    "hybrid-moe-35b": (
        "qwen3_5_moe_text",
        _hybrid(
            40,
            hidden_size=2048,
            num_key_value_heads=2,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
    ),
}


def save_config(name, folder):
    family, sizes = CONFIGS[name]
    AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    return folder


@cache
def shape_and_adapter(name):
    with TemporaryDirectory() as folder:
        skeleton = build_skeleton(save_config(name, folder), False)
    return read_shape(skeleton, name), resolve_adapter(skeleton, LoraConfig())

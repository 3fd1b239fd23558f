"""A small random checkpoint of each model family, with the keys and files of the published ones.

Head sizes are the real ones, since they decide which kernels a GPU runs. Windows and chunks are
short, so that a test's sequences cross them.
"""

import json
import re

from tests import tiny

VOCAB = 512
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
_IDS = {"bos_token_id": 1, "eos_token_id": tiny.END, "pad_token_id": 0}
_WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_GEMMA = _WINDOW | {"head_dim": 256, "query_pre_attn_scalar": 256, "tie_word_embeddings": True}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}
_SHARED_EXPERT = _EXPERTS | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
_GPT_OSS = _WINDOW | {
    "head_dim": 64,
    "intermediate_size": 256,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "swiglu_limit": 7.0,
    "rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
}
_QWEN3_5 = {
    "head_dim": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_GEMMA4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 32,
    "num_hidden_layers": 4,
    "layer_types": _WINDOW["layer_types"] * 2,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": VOCAB,
}
_TOWER = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {
    "depth": 1,
    "num_heads": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "out_hidden_size": 256,
    "deepstack_visual_indexes": [],
}
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 16,
    "size": {"shortest_edge": 4096, "longest_edge": 65_536},
}


def _text(architecture, model_type, **keys):
    return {"architectures": [architecture], "model_type": model_type} | _SIZES | _IDS | keys


def _with_tower(architecture, model_type, text, tower, **keys):
    text = _SIZES | _IDS | text
    parts = {"text_config": text, "vision_config": tower}
    own = {"tie_word_embeddings": text["tie_word_embeddings"]} | keys
    return {"architectures": [architecture], "model_type": model_type} | _IDS | parts | own


def _phi3(switch):
    factors = {
        "short_factor": [1 + n / 48 for n in range(48)],
        "long_factor": [1.0 + n for n in range(48)],
    }
    return _text(
        "Phi3ForCausalLM",
        "phi3",
        hidden_size=384,
        original_max_position_embeddings=switch,
        rope_scaling={"type": "longrope"} | factors,
    )


def _qwen3_5(kind, **text):
    return _with_tower(
        f"Qwen3_5{kind.title().strip('_')}ForConditionalGeneration",
        f"qwen3_5{kind}",
        _QWEN3_5 | text | {"model_type": f"qwen3_5{kind}_text"},
        _QWEN_TOWER,
        vision_start_token_id=tiny.VOCAB,
        image_token_id=tiny.VOCAB + 1,
        vision_end_token_id=tiny.VOCAB + 2,
        video_token_id=tiny.VOCAB + 3,
    )


def _gemma4(**text):
    return _with_tower(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        _GEMMA4 | text | {"model_type": "gemma4_text"},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 64, "position_embedding_size": 64},
        audio_config=None,
        **{f"{name}_token_id": VOCAB - n for n, name in enumerate(("image", "audio", "video"), 1)},
    )


FAMILIES = {
    "llama": _text(
        "LlamaForCausalLM",
        "llama",
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    ),
    "llama4": _with_tower(
        "Llama4ForConditionalGeneration",
        "llama4",
        {
            "model_type": "llama4_text",
            "head_dim": 128,
            "intermediate_size": 256,
            "intermediate_size_mlp": 512,
            "num_local_experts": 4,
            "num_experts_per_tok": 1,
            "interleave_moe_layer_step": 2,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 32,
            "use_qk_norm": True,
        },
        _TOWER
        | {"image_size": 56, "intermediate_size": 512, "vision_output_dim": 128}
        | {"projector_input_dim": 128, "projector_output_dim": 128},
        image_token_index=VOCAB - 1,
    ),
    "qwen2": _text("Qwen2ForCausalLM", "qwen2"),
    "qwen3": _text("Qwen3ForCausalLM", "qwen3", head_dim=128, tie_word_embeddings=True),
    "qwen3_moe": _text("Qwen3MoeForCausalLM", "qwen3_moe", head_dim=128, num_experts=8, **_EXPERTS),
    "qwen3_5": _qwen3_5(""),
    "qwen3_5_moe": _qwen3_5("_moe", num_experts=8, shared_expert_intermediate_size=128, **_EXPERTS),
    "qwen3_5_text": _text("Qwen3_5ForCausalLM", "qwen3_5_text", **_QWEN3_5),
    "phi3": _phi3(switch=512),
    "phi3_long": _phi3(switch=48),
    "mistral": _text("MistralForCausalLM", "mistral", head_dim=128, sliding_window=32),
    "mistral_tekken": _text("MistralForCausalLM", "mistral", head_dim=128, sliding_window=None),
    "gemma2": _text(
        "Gemma2ForCausalLM",
        "gemma2",
        **_GEMMA,
        hidden_act="gelu_pytorch_tanh",
        attn_logit_softcapping=2.0,
        final_logit_softcapping=30.0,
    ),
    "gemma3_text": _text("Gemma3ForCausalLM", "gemma3_text", **_GEMMA),
    "gemma3": _with_tower(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        _GEMMA | {"model_type": "gemma3_text", "rope_scaling": _LINEAR},
        _TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tiny.VOCAB,
        eoi_token_index=tiny.VOCAB + 1,
        image_token_index=tiny.VOCAB + 2,
    ),
    "gemma4": _gemma4(hidden_size_per_layer_input=64, num_kv_shared_layers=2),
    "gemma4_moe": _gemma4(
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        use_bidirectional_attention="vision",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=128,
    ),
    "granite": _text(
        "GraniteForCausalLM",
        "granite",
        attention_multiplier=0.1,
        embedding_multiplier=2.0,
        residual_multiplier=0.5,
        logits_scaling=2.0,
    ),
    "olmo2": _text("Olmo2ForCausalLM", "olmo2"),
    "olmo3": _text(
        "Olmo3ForCausalLM", "olmo3", **_WINDOW, rope_scaling=_YARN, rope_theta=500_000.0
    ),
    "smollm3": _text("SmolLM3ForCausalLM", "smollm3", no_rope_layers=[1, 0]),
    "gpt_oss": _text(
        "GptOssForCausalLM",
        "gpt_oss",
        **_GPT_OSS,
        quantization_config={
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
                *("model.embed_tokens", "lm_head"),
            ],
        },
    ),
    "gpt_oss_bf16": _text("GptOssForCausalLM", "gpt_oss", **_GPT_OSS),
    "lfm2": _text(
        "Lfm2ForCausalLM",
        "lfm2",
        layer_types=["conv", "full_attention"],
        block_dim=256,
        block_ff_dim=768,
        block_auto_adjust_ff_dim=True,
        block_ffn_dim_multiplier=1.0,
        block_multiple_of=256,
        conv_dim=256,
        conv_L_cache=3,
        conv_bias=False,
        tie_word_embeddings=True,
    ),
    "glm4": _text("Glm4ForCausalLM", "glm4", head_dim=128, partial_rotary_factor=0.5),
    "glm4_moe": _text(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        **_SHARED_EXPERT,
        head_dim=128,
        partial_rotary_factor=0.5,
        attention_bias=True,
        use_qk_norm=True,
    ),
    "deepseek_v3": _text(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        **_SHARED_EXPERT,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=256,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        moe_layer_freq=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
}


def save_family(folder, name):
    import torch
    from transformers import AutoConfig

    from flash.models.shape import model_class

    published = FAMILIES[name] | {"torch_dtype": "bfloat16"}
    folder.mkdir(parents=True, exist_ok=True)
    unquantized = {key: value for key, value in published.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(unquantized))
    config = AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = model_class(config).from_config(config, dtype=torch.bfloat16)
    _vary(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(published))
    if "quantization_config" in published:
        _store_experts_as_mxfp4(folder / "model.safetensors")
    _save_tokenizer(folder, name)
    return folder


def _vary(model):
    """transformers starts with attention so even, and norms and biases so plain, that a model
    which ignored them would give the same result."""
    for name, parameter in model.named_parameters():
        values = parameter.data
        if model.config.model_type == "gemma4" and name.endswith("q_norm.weight"):
            values *= len(values) ** -0.5  # Its attention has no scale but this.
        elif values.dim() == 1:
            values += values.clone().normal_(std=0.1)
        elif re.search(r"\.(q|k|qkv|q_b|kv_b)_proj", name):
            values.normal_(std=values.shape[1] ** -0.5)


def _store_experts_as_mxfp4(path):
    """Each byte holds two values, and 32 values share a power of two."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(path)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(119, 121, blocks, dtype=torch.uint8)
    save_file(weights, path, metadata={"format": "pt"})


def _save_tokenizer(folder, name):
    if name == "mistral_tekken":
        from tests.tekken import save_tekken

        save_tekken(folder, VOCAB)
        return
    tokenizer = tiny.save_tokenizer(folder)
    if name in ("qwen3_5", "qwen3_5_moe"):
        # A server reads the processor's files, which training on text does not.
        tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
        tokenizer.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(_QWEN_PROCESSOR))


def save_adapter(folder, model, size=0.04, targets=("all-linear",)):
    """An adapter whose every layer matters, where a new one changes nothing."""
    import torch

    from flash.config.schema import LoraConfig
    from flash.models.adapted import AdaptedModel, load_base
    from flash.models.lora import resolve_adapter
    from flash.models.shape import build_skeleton

    spec = resolve_adapter(build_skeleton(model, False), LoraConfig(targets=list(targets)))
    adapted = AdaptedModel(load_base(model, torch.float32, False), spec, 0, str(model))
    for name, weight in adapted.weights.items():
        if "lora_B" in name:
            weight.data.normal_(std=size)
    adapted.save(folder)
    return folder


def load_eager(model, adapter=None):
    """The reference: transformers' plainest path, and peft's."""
    import peft
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    has_tower = hasattr(config, "vision_config")
    loader = getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_tower else 'CausalLM'}")
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if hasattr(config, "quantization_config"):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    base = loader.from_pretrained(model, **options).float()
    if config.model_type == "olmo3" and config.rope_parameters.get("rope_type") == "yarn":
        _mend_olmo3(base)
    return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu") if adapter else base


def _mend_olmo3(base):
    """Its sliding layers have plain rotary positions, which transformers 5.9 forgets."""
    import torch

    def plain(attention, args, kwargs):
        size, theta = attention.head_dim, base.config.rope_parameters["rope_theta"]
        positions = torch.arange(kwargs["hidden_states"].shape[1])
        angles = positions.outer(theta ** -(torch.arange(0, size, 2) / size)).repeat(1, 1, 2)
        return args, kwargs | {"position_embeddings": (angles.cos(), angles.sin())}

    for layer in base.model.layers:
        if layer.self_attn.sliding_window:
            layer.self_attn.register_forward_pre_hook(plain, with_kwargs=True)


def eager_logprobs(reference, tokens, vocab_size):
    """Of each token after the first, in a pass of this sequence alone."""
    import torch

    tokens = torch.tensor(list(tokens))
    with torch.no_grad():
        logits = reference(input_ids=tokens[None], use_cache=False).logits[0, :-1, :vocab_size]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]

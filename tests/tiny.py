"""Tiny random models and a byte-level tokenizer, so that no test needs a download."""

import io
import json

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
END = 2
VOCAB = 259
PADDED_VOCAB = 272
_COMMON = {
    "vocab_size": PADDED_VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": END,
    "pad_token_id": END,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "sliding_window": 6},
    "granite": {"logits_scaling": 4.0},
    "gpt2": {},
    "qwen2_moe": _EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS,
}
VISION_CHATML = CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}",
)
_SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_SMOL_PIXELS = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 32},
    "max_image_size": {"longest_edge": 16},
}
_QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 256, "longest_edge": 4096},
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 24}
_QWEN_TOWER = _TOWER | {"out_hidden_size": 32}
VISION_FAMILIES = {
    "idefics3": (
        {"scale_factor": 2, "pad_token_id": END},
        {"model_type": "llama"},
        {"image_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"hidden_size": 16, "intermediate_size": 24},
    ),
    "qwen2_5_vl": (
        {},
        {"rope_parameters": _ROPE},
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": (
        {},
        {"rope_parameters": _ROPE},
        _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (
        {},
        _HYBRID | {"rope_parameters": _ROPE | {"partial_rotary_factor": 1.0}},
        _QWEN_TOWER | {"num_position_embeddings": 16},
    ),
}


def save_tokenizer(folder, template=CHATML, merges=(), reverse=False):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    pieces += map("".join, merges)
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, family="llama", seed=0, template=CHATML, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, template)
    return folder


def save_vision_model(folder, family="idefics3", template=None, **changes):
    """An image of 16 x 16 pixels is 4 tokens. SmolVLM's family also splits larger ones."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    is_qwen = family.startswith("qwen")
    special = _QWEN_TOKENS if is_qwen else _SMOL_TOKENS
    written = "".join(special[:3]) if is_qwen else special[1]
    template = template or VISION_CHATML.replace("IMAGE", written)
    tokenizer = save_tokenizer(folder, template)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    own, text, vision = VISION_FAMILIES[family]
    ids = {"image_token_id": VOCAB + 1}
    if is_qwen:
        ids |= {"vision_start_token_id": VOCAB, "video_token_id": VOCAB + 3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        text_config=_COMMON | text | changes,
        vision_config={"patch_size": 4, "initializer_range": 0.1} | vision,
        **own | ids,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    pixels, processor = (_QWEN_PIXELS, {}) if is_qwen else (_SMOL_PIXELS, {"image_seq_len": 4})
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def picture(seed, size=(16, 16), **saving):
    """A PNG of noise."""
    import numpy as np
    from PIL import Image

    values = np.random.RandomState(seed).randint(256, size=(*size[::-1], 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(values).save(file, **{"format": "PNG"} | saving)
    return file.getvalue()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path

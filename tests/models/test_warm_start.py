"""An adapter from another tool is carried over exactly, or refused by name."""

import json

import peft
import pytest
from transformers import AutoModelForCausalLM

from flash.config.schema import LoraConfig
from flash.errors import KeyRefused
from flash.models.lora import resolve_adapter


def saved(folder, model, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)
    base = AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, config).save_pretrained(folder, save_embedding_layers=False)
    return AutoModelForCausalLM.from_pretrained(model), LoraConfig(init_from=str(folder))


@pytest.mark.parametrize(
    "options, name",
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1, 2]}, "trained tokens"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"use_dora": True}, "DoRA"),
        ({"use_rslora": True}, "rsLoRA"),
        ({"bias": "all"}, "bias=all"),
        ({"lora_bias": True}, "lora_bias"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"target_modules": ["q_proj", "lm_head"]}, "an adapter for lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_extra_is_refused_by_name(tmp_path, tiny_model, options, name):
    with pytest.raises(KeyRefused, match=f"{name}.*Merge this one"):
        resolve_adapter(*saved(tmp_path, tiny_model, **options))


def test_harmless_settings_pass_and_an_unknown_one_does_not(tmp_path, tiny_model):
    options = {"lora_dropout": 0.1, "layers_to_transform": [1], "modules_to_save": ["score"]}
    start = saved(tmp_path, tiny_model, init_lora_weights="gaussian", **options)
    assert resolve_adapter(*start).targets == ["1.self_attn.q_proj", "1.self_attn.v_proj"]
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_later": True, "unset": None}))
    with pytest.raises(KeyRefused, match=r"uses use_later\. "):
        resolve_adapter(*start)

"""Stand-ins for the models whose chat templates TRL publishes. `make test` fetches the templates.

A stand-in has its family's markers and end tokens over a vocabulary of bytes. It shows masks,
stops and parsing, and says nothing of the family's layers.
"""

import json
import re
from functools import cache
from pathlib import Path

import pytest

from flash.data.chat import Chat
from flash.data.processor import Processor
from tests import tiny

FOLDER = Path(__file__).parents[1] / ".venv/trl/trl/chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
needs_templates = pytest.mark.skipif(not NAMES, reason="'make test' fetches them into .venv/trl")

# By the start of a template's name: the first token, then those that end generation.
_FAMILIES = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    ("gemma4", "diffusion_gemma"): ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "glm": (None, "<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|endoftext|>", "<|call|>"),
    ("idefics", "smolvlm"): ("<s>", "<end_of_utterance>"),
    "inkling": (None, "<|content_model_end_sampling|>"),
    "laguna": ("〈|EOS|〉", "〈|EOS|〉", "</assistant>"),
    "lfm2": ("<|startoftext|>", "<|im_end|>"),
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ("llava", "mistral"): ("<s>", "</s>"),
    "muse": ("<|begin_of_text|>", "<|eot|>", "<|end_of_text|>"),
    "olmo3": (None, "<|endoftext|>", "<|im_end|>"),
    ("phi3", "phi4_mini"): (None, "<|endoftext|>", "<|end|>"),
    ("qwen2_base", "qwen2_5_base"): (None, "<|endoftext|>"),
    "": (None, "<|im_end|>", "<|endoftext|>"),
}
_SPECIAL = re.compile(
    r"""<\|"\|>|<\|[\w/]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|<(?:start|end)_of_\w+>|<sop>"""
    r"|\[/?[A-Z][A-Z_]{2,}\]|\[gMASK\]"
)
# Single tokens too, but ones that decoding keeps.
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>")
_VISION = ("idefics", "llava", "smolvlm")


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def end_markers(name):
    """What the model's generation config lists. The first is the tokenizer's own end token."""
    return list(_family(name)[1:])


def end_ids(name):
    return tokenizer(name).convert_tokens_to_ids(end_markers(name))


@cache
def tokenizer(name):
    """Shared between tests, so copy it before changing it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    text, (first, *ends) = template(name), _family(name)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    # Phi-4-mini's template builds these from the role.
    roles = ["<|system|>", "<|user|>", "<|tool|>"] * name.startswith("phi4_mini")
    special = {*_SPECIAL.findall(text), *roles, *ends, first} - {None}
    core.add_special_tokens(sorted(special))
    core.add_tokens(sorted(set(_ORDINARY.findall(text)) - special))
    if first:
        core.post_processor = processors.TemplateProcessing(
            single=[first, "$A"], special_tokens=[(first, core.token_to_id(first))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=first, eos_token=ends[0], chat_template=text
    )


def chat(name, **template_kwargs):
    """A vision model's has a processor, which is never loaded while there are no images."""
    processor = Processor(FOLDER, "{}", False) if name.startswith(_VISION) else None
    return Chat(tokenizer(name), template_kwargs, processor)


def save_config(folder, name):
    """All that `end_tokens` reads."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids(name)}))
    return folder


def save_model(folder, name):
    """A tiny random Llama that speaks the template."""
    own = tokenizer(name)
    ids = {"bos_token_id": own.bos_token_id, "eos_token_id": end_ids(name), "pad_token_id": None}
    tiny.save_model(folder, vocab_size=len(own), max_position_embeddings=8192, **ids)
    own.save_pretrained(folder)
    return folder


def _family(name):
    return next(tokens for start, tokens in _FAMILIES.items() if name.startswith(start))

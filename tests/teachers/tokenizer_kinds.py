"""Small tokenizers of each kind that real models use."""

import json
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.tiny import CHATML

SPECIAL = ["<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, START, END = 1, 2, 3
CORPUS = ["the cat sat on the mat", "then the café ate 12 hats", "日本語 日本 🙂 that\n\n"] * 3
# Llama 2's way: a space comes between the prompt and the reply.
SPACED = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
_NORMALISERS = {
    None: lambda: None,
    "nfc": normalizers.NFC,
    "harsh": lambda: normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Replace(Regex(" {2,}"), " ")]
    ),
}


def wrap(core, template=CHATML, eos="<|im_end|>"):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=template)


def byte_level(merges=30, prefix_space=False, normaliser=None, **options):
    core = Tokenizer(models.BPE())
    core.normalizer = _NORMALISERS[normaliser]()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=len(SPECIAL) + 256 + merges,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    return wrap(core, **options)


def sentencepiece(legacy=False, byte_fallback=True, **options):
    pieces, merges = _learnt_pieces()
    pieces = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256) if byte_fallback] + pieces
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    core = Tokenizer(
        models.BPE(
            vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback, fuse_unk=True
        )
    )
    if legacy:
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    core.add_special_tokens(SPECIAL)
    return wrap(core, **options)


def unigram(drops_spaces=False, **options):
    pieces = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + _learnt_pieces()[0]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    splitting = [pre_tokenizers.WhitespaceSplit()] if drops_spaces else []
    core.pre_tokenizer = pre_tokenizers.Sequence([*splitting, pre_tokenizers.Metaspace()])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    core.add_special_tokens(SPECIAL)
    return wrap(core, **options)


def word_piece():
    pieces = [*SPECIAL, "the", "##n"]
    core = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="<unk>"))
    return wrap(core)


@cache
def _learnt_pieces():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.train_from_iterator(CORPUS[:2], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    model = json.loads(core.to_str())["model"]
    return list(model["vocab"]), [tuple(pair) for pair in model["merges"]]

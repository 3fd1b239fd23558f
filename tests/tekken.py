"""A small tekken.json, the tokenizer file of Mistral's own library."""

import json
from base64 import b64encode
from itertools import product

END = 2
SPECIAL_COUNT = 32
_SPECIAL = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    *("[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]"),
]
_THINKING = ["[THINK]", "[/THINK]"]
_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
# "12" is a piece that the pattern never lets through, so a wrong pattern shows.
_WORDS = [b"12", b"th", b"he", b"the", b" the", b"in", b"IN", b"ST", b"\n\n", b"\xc3\xa9"]


def save_tekken(folder, vocab_size=320, version="v13"):
    """`vocab_size` counts the 32 special tokens and the 256 bytes, so it is at least 288."""
    letters = b" etaoinshrdlucmfwypvbgkqjxz"
    longer = (bytes(p) for size in (2, 3, 4) for p in product(letters, repeat=size))
    pieces = dict.fromkeys(bytes([byte]) for byte in range(256))
    assert vocab_size >= SPECIAL_COUNT + len(pieces)
    words = iter(_WORDS)
    while len(pieces) < vocab_size - SPECIAL_COUNT:
        pieces[next(words, None) or next(longer)] = None
    description = {
        "config": {
            "pattern": _PATTERN,
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": vocab_size,
            "default_num_special_tokens": SPECIAL_COUNT,
            "version": version,
        },
        "vocab": [
            {"rank": rank, "token_bytes": b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate(_SPECIAL + _THINKING * (int(version[1:]) >= 13))
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(description))
    return folder / "tekken.json"

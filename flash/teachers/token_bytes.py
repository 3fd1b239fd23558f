"""The exact bytes that tokens stand for, which decoding to text would lose."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from flash.errors import InputError

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a visible byte as itself, and the others as the letters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class TokenBytes:
    def __init__(self, tokenizer: Any, owner: str) -> None:
        self._core: Any = getattr(tokenizer, "backend_tokenizer", None)
        description = {} if self._core is None else json.loads(self._core.to_str())
        steps = list(_steps(description))
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self._space = next(filter(None, map(_space_mark, steps)), "")
        if not (self._is_byte_level or self._space):
            raise InputError(
                f"The student and the teacher have different tokenizers, and the {owner}'s is "
                "neither byte-level BPE nor SentencePiece, so their tokens cannot be aligned. "
                "Set teacher.model to a model with the student's tokenizer."
            )
        self._has_byte_pieces = bool(description["model"].get("byte_fallback"))
        self._added = {token["id"]: token for token in description["added_tokens"]}
        self.of = cache(self._spell)

    def _spell(self, token: int) -> bytes | None:
        """None for what is not text: a special token, or an id from the head's padding."""
        added = self._added.get(token)
        piece: str | None = added["content"] if added else self._core.id_to_token(token)
        if piece is None or (added and added["special"]):
            return None
        if self._is_byte_level:
            if added or not all(letter in _BYTE_OF_LETTER for letter in piece):
                return piece.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._has_byte_pieces and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace(self._space, " ").encode()


def continuation_encoder(tokenizer: Any) -> Any:
    """A copy for text in mid-sequence: it adds no space or token, and reads no special token."""
    from tokenizers import Tokenizer

    description = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = list(_steps(description))
    # Where splitting drops the spaces, only the prefix on each word brings them back.
    drops_spaces = any(step["type"] == "WhitespaceSplit" for step in steps)
    for step in steps:
        if step["type"] == "Prepend":
            step.update(type="Sequence", normalizers=[])
        elif step["type"] == "Metaspace" and not drops_spaces:
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    if description["model"]["type"] == "Unigram":
        _hide_special_pieces(description)
    description.update(post_processor=None, truncation=None, padding=None)
    encoder = Tokenizer.from_str(json.dumps(description))
    encoder.encode_special_tokens = True
    return encoder


def _hide_special_pieces(description: dict[str, Any]) -> None:
    """Unigram matches any piece of its vocabulary in text, so these get names that none holds."""
    pieces = description["model"]["vocab"]
    for token in description["added_tokens"]:
        if token["special"] and token["id"] < len(pieces):
            token["content"] = pieces[token["id"]][0] = f"\U0010ffff{token['content']}"


def _steps(description: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every normaliser, pre-tokenizer and decoder, however deep in sequences."""
    pending = [description.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")]
    while pending:
        if step := pending.pop():
            yield step
            for members in ("normalizers", "pretokenizers", "decoders"):
                pending += step.get(members, [])


def _space_mark(step: dict[str, Any]) -> str | None:
    if step["type"] == "Metaspace":
        return str(step["replacement"])
    is_mark = step["type"] == "Replace" and step["pattern"] == {"String": "▁"}
    return "▁" if is_mark else None

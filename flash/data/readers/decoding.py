"""Bytes to lines of text, in the encoding that chardet finds."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import chardet

from flash.data.rows import MAX_ROW_SIZE, ReadLog, too_large
from flash.errors import InputError

# Offered more code pages, chardet takes some Western text for Cyrillic or Chinese.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# No byte-order mark vouches for these, and almost any bytes are valid in them.
_GUESSES = ("Windows-1252", "utf-16-le", "utf-16-be")
SAMPLE_BYTES = 4 << 20
_ACCENT = re.compile("[^\x00-\x7f]")
_UNDECODED = re.compile("[\udc80-\udcff]")


def decoded_pieces(file: IO[bytes], path: Path, log: ReadLog) -> Iterator[str]:
    """Lines, ending in '\\n'. One over the row limit comes in pieces, so none fills the memory."""
    found = chardet.detect(
        file.read(SAMPLE_BYTES),
        max_bytes=SAMPLE_BYTES,
        include_encodings=ENCODINGS,
        no_match_encoding="utf-8",
    )
    encoding = found["encoding"] or "utf-8"
    file.seek(0)
    line, should_warn = 1, encoding in _GUESSES
    with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
        try:
            while piece := text.readline(MAX_ROW_SIZE + 1):
                if "\0" in piece:
                    raise _refusal(path, line, "holds a zero byte, so it is damaged or is not text")
                if not piece.isascii() and _UNDECODED.search(piece):
                    raise _refusal(path, line, "holds bytes that are not UTF-8")
                if should_warn and (accent := _ACCENT.search(piece)):
                    should_warn = False
                    shown = piece[max(0, accent.start() - 15) : accent.end() + 15].strip()
                    log.warnings.append(
                        f"{path}:{line}: the file is not UTF-8 throughout, so all of it was read "
                        f"as {encoding}. If {shown!r} looks wrong, save it as UTF-8."
                    )
                # Files that were joined end to end keep their byte-order marks.
                yield piece.lstrip("\ufeff")
                line += piece.endswith("\n")
        except UnicodeError:
            cause = f"is damaged {encoding.upper()} text, here or further on"
            raise _refusal(path, line, cause) from None


def whole_lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    for number, piece in enumerate(pieces, 1):
        if len(piece) > MAX_ROW_SIZE and not piece.endswith("\n"):
            raise too_large(f"{path}:{number}")
        # Old Windows programs end a file with Ctrl-Z.
        yield piece.removesuffix("\x1a")


def _refusal(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}:{line}: {cause}. Check that line, and save the file as UTF-8.")

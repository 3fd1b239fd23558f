"""Bytes to lines of text, whatever the encoding and the line endings."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from flash.data.rows import MAX_ROW_SIZE, ReadLog, too_large
from flash.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_WIDE_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
_NOT_WESTERN = re.compile(rb"(?![\x80-\xbf]{3})[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


def decoded_pieces(file: IO[bytes], path: Path, log: ReadLog) -> Iterator[str]:
    """Lines, ending in '\\n'. One over the row limit comes in pieces, so none fills the memory."""
    encoding = _encoding(file.read(512))
    file.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    guess = _Guess(path, log, utf8_line=1 if encoding == "utf-8-sig" else 0)
    line = 1
    with io.TextIOWrapper(file, encoding, errors) as text:
        try:
            while piece := text.readline(MAX_ROW_SIZE + 1):
                if "\0" in piece:
                    raise InputError(
                        f"{path}:{line}: holds a zero byte, so the file is damaged or is not "
                        "text. Save it again, as UTF-8."
                    )
                if not piece.isascii():
                    # Files that were joined end to end keep their byte-order marks.
                    piece = guess.decoded(piece, line).lstrip("\ufeff")
                yield piece
                line += piece.endswith("\n")
        except UnicodeError:
            raise InputError(
                f"{path}: is damaged {encoding.upper()} text, at or after line {line}. "
                "Save it again, as UTF-8."
            ) from None


def whole_lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    for number, piece in enumerate(pieces, 1):
        if len(piece) > MAX_ROW_SIZE and not piece.endswith("\n"):
            raise too_large(f"{path}:{number}")
        # Old Windows programs end a file with Ctrl-Z.
        yield piece.removesuffix("\x1a")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero halves of its ASCII characters.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _looks_foreign(raw: bytes) -> bool:
    """Western text has its accents here and there. Cyrillic and Asian text is little else."""
    high = raw.translate(None, bytes(range(128)))
    return bool(_NOT_WESTERN.search(raw)) or (len(set(high)) > 4 and 2 * len(high) > len(raw))


class _Guess:
    """The first line that is not ASCII decides between UTF-8 and Windows-1252."""

    def __init__(self, path: Path, log: ReadLog, utf8_line: int) -> None:
        self._path, self._log = path, log
        self._utf8_line, self._western_line = utf8_line, 0

    def decoded(self, piece: str, line: int) -> str:
        stray = _STRAY_BYTE.search(piece)
        if not stray or len(_WIDE_CHARACTER.findall(piece)) >= len(_STRAY_BYTE.findall(piece)):
            self._utf8_line = self._utf8_line or line
        if self._utf8_line and (stray or self._western_line):
            raise InputError(
                f"{self._path}:{self._western_line or line}: holds bytes that are not UTF-8, "
                f"though line {self._utf8_line} has UTF-8 text. Retype those characters, and save "
                "the file as UTF-8."
            )
        if not stray:
            return piece
        raw = piece.encode(errors="surrogateescape")
        if _looks_foreign(raw):
            raise InputError(
                f"{self._path}:{line}: is not UTF-8, UTF-16 or Windows-1252 text. "
                "Save the file as UTF-8."
            )
        text = raw.decode("cp1252")
        if not self._western_line:
            self._western_line = line
            shown = text[max(0, stray.start() - 15) : stray.start() + 15].strip()
            self._log.warnings.append(
                f"{self._path}:{line}: is not UTF-8, so the file was read as Windows-1252. "
                f"If {shown!r} looks wrong, save it as UTF-8."
            )
        return text

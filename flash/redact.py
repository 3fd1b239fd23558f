"""Keeps secrets out of everything that Flash writes or prints."""

import html
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from string import punctuation
from typing import IO, Any
from urllib.parse import quote, quote_plus

MARK = "[redacted]"
SHORTEST_SECRET = 8
LONGEST_SECRET = 4096
LONGEST_LINE = 1 << 16
NAMED_SECRETS = "FLASH_SECRET_VARIABLES"
"""Lists further variables that hold secrets, separated by commas."""
SHIPPED_ROOT = "FLASH_SHIPPED_ROOT"
"""On a remote worker, the folder that stands for the root of the user's machine."""
_SECRET_WORD = r"(?:token|secret|password|passwd|credentials?|(?:api|access|private)[_-]?key)"
_SECRET_VARIABLE = re.compile(rf"(?:(?:^|_)(?:{_SECRET_WORD}|key)|password)$", re.IGNORECASE)
_TOKEN_SHAPES = {
    "hf_": r"[A-Za-z0-9]{20,}",
    "sk-": r"[\w-]{20,}",
    "ghp_": r"[A-Za-z0-9]{30,}",
    "github_pat_": r"\w{30,}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "eyJ": r"[\w-]{10,4096}\.eyJ[\w-]{10,}\.[\w-]{10,}",
}
# Where a word starts, also after an escape such as \n or %20.
_START = r"(?:\b|(?<=\\[nrt])|(?<=%\w\w)|(?<=\\u\w{4}))"
_SECRET_NAME = rf"[\w-]{{0,32}}(?:{_SECRET_WORD}|signature)"
# Each pattern comes with text that a match must hold. Looking for that is far quicker, and every
# completion passes through here.
_Patterns = list[tuple[str, re.Pattern[str]]]
_TOKENS = [(start, re.compile(f"({_START}){start}{rest}")) for start, rest in _TOKEN_SHAPES.items()]
_CREDENTIALS = [
    (clue, re.compile(pattern))
    for clue, pattern in (
        ("@", r"(:(?:\\*/){2})[^/\s@]+(?=@)"),
        ("%40", r"(?i)(%3A(?:%2F%2F|//))(?:(?!%2F)[^/\s@])+(?=%40)"),
        ("Bearer", rf"({_START}Bearer(?: |%20|\+))(?=\S{{0,200}}\d)[\w.~+/=%-]{{8,}}"),
        ("Basic ", r"([Aa]uthorization\W{1,9}Basic )[\w+/=]{8,}"),
        # In a URL's query or a command's flag. Elsewhere, token=... is as likely a user's own text.
        ("=", rf"(?i)((?:[?&]|--|\\u0026){_SECRET_NAME}=)[^\s&'\"]+"),
        ("%3", rf"(?i)((?:%3F|%26){_SECRET_NAME}%3D)(?:(?!%26)[^\s&'\"])+"),
        ("://", r"(?i)([?&](?:key|sig)=)[^\s&'\"]{8,}"),
        ("--", rf"(?i)(--[\w-]{{0,32}}{_SECRET_WORD} )(?=\S*\d)[\w.~+/=][\w.~+/=-]{{7,}}"),
    )
]
_WORD = re.compile(r"[A-Za-z][a-z]{0,11}")
_PATH = r"(?<![\w.~:/-])[\w.~-]*/[\w.~/-]*"
_SURE_PIECE = 16
_CUTS = ("...", "…", "\n[")
_MESSAGE_KEYS = {"error", "message", "line", "notes"}
_NAME_KEYS = {
    *("model", "revision", "tokenizer", "chat_template", "data", "train", "eval", "split"),
    *("environment", "use", "schema", "functions", "init_from", "output"),
    *("run", "name", "path", "adapter", "against", "row"),
}
_FREE_FORM_KEYS = ("kwargs", "turns", "env", "verl_overrides")


def redact(text: str) -> str:
    """For what people read: logs, messages and the terminal."""
    return _by_shape(_by_value(with_client_paths(text), is_data=False), _TOKENS + _CREDENTIALS)


def clip(text: str, characters: int) -> str:
    """Redacts first, since what a cut leaves of a secret may be too little to know it by."""
    return redact(text[: characters + LONGEST_SECRET])[:characters]


def with_client_paths(text: str) -> str:
    """What a remote worker writes is read on the user's machine, and names the files there."""
    root = os.environ.get(SHIPPED_ROOT)
    return text.replace(f"{root}/", "/") if root else text


def redact_values(value: Any) -> Any:
    """For nested plain data, which is read back: its paths, names and ordinary words stay."""
    return _redact_field(value, "", has_names=True, has_credentials=True)


def holds_secret(text: str) -> bool:
    return bool(redact_values(text) != with_client_paths(text))


def _redact_field(value: Any, key: str, has_names: bool, has_credentials: bool) -> Any:
    has_names &= not key.endswith(_FREE_FORM_KEYS)
    if isinstance(value, dict):
        is_sample = has_names and value.keys() >= {"completion", "tokens"}
        if is_sample:
            # A model that was shown no password has made up any that it writes.
            turns = (turn for turn in value.get("turns") or () if turn["role"] != "assistant")
            shown = f"{value.get('prompt')} {' '.join(str(turn['content']) for turn in turns)}"
            has_credentials = redact(shown) != shown
        fields = {
            name: _redact_field(
                item, key if key in _MESSAGE_KEYS else str(name), has_names, has_credentials
            )
            for name, item in value.items()
        }
        if is_sample and any(fields.get(k) != value.get(k) for k in ("completion", "turns")):
            fields["redacted"] = True
        return fields
    if isinstance(value, list | tuple):
        return [_redact_field(item, key, has_names, has_credentials) for item in value]
    if not isinstance(value, str):
        return value
    if key in _MESSAGE_KEYS or is_secret_name(key):
        return redact(value)
    text = with_client_paths(value)
    hidden = _by_value(text, is_data=True, has_credentials=has_credentials)
    is_name = has_names and (key.rpartition(".")[2] in _NAME_KEYS or key.endswith("column"))
    if hidden != text and ((is_name and "://" not in text) or _is_path(value)):
        hidden = text
    return _by_shape(hidden, _TOKENS + _CREDENTIALS * has_credentials)


def _is_path(text: str) -> bool:
    return text.startswith("/") and os.path.exists(text)  # noqa: PTH110


def _by_shape(text: str, patterns: _Patterns) -> str:
    for clue, pattern in patterns:
        if clue in text:
            text = pattern.sub(rf"\1{MARK}", text)
    return text


def _by_value(text: str, is_data: bool, has_credentials: bool = True) -> str:
    secrets = [
        secret
        for secret in environment_secrets()
        if secret[:SHORTEST_SECRET] in text or secret[-SHORTEST_SECRET:] in text
    ]
    for secret in secrets:
        if not _is_ordinary_word(secret):
            text = text.replace(secret, MARK)
        elif not is_data:
            text = re.sub(f"({_PATH})|{secret}", lambda found: found[1] or MARK, text)
        elif has_credentials:
            text = re.sub(rf"((?i:{_SECRET_WORD}|_key)\W{{1,5}}){secret}\b", rf"\1{MARK}", text)
    for secret in secrets:
        # The ends of a path or an address are no part of its secret.
        if not secret.startswith(("/", "%2F")) and "://" not in secret:
            text = _without_pieces(text, secret, is_data)
    return text


def _is_ordinary_word(secret: str) -> bool:
    """Such as 'postgres', which a path or a prompt holds by chance."""
    named = (os.environ.get(name, "").strip() for name in _named_secrets())
    return bool(_WORD.fullmatch(secret)) and secret not in named


def _without_pieces(text: str, secret: str, is_data: bool) -> str:
    """Removes a secret's start or end, as truncation leaves it. The end is found in reverse."""
    for step in (1, -1):
        whole = secret[::step]
        kept, *rests = text[::step].split(start := whole[:SHORTEST_SECRET])
        parts = [kept]
        for rest in (start + rest for rest in rests):
            size = len(os.path.commonprefix([whole, rest]))  # noqa: RUF071
            is_sure = size >= _SURE_PIECE or size == len(rest) or rest.startswith(_CUTS, size)
            is_word = _WORD.fullmatch(rest[:size][::step].strip(punctuation + " "))
            is_piece = not is_word and (is_sure or not is_data)
            parts.append(MARK[::step] + rest[size:] if is_piece else rest)
        text = "".join(parts)[::step]
    return text


def may_have_been(redacted: Any, value: Any) -> bool:
    """Whether plain data differs from a redacted copy only where that has marks."""
    pieces = json.dumps(redacted, sort_keys=True).split(MARK)
    return bool(re.fullmatch(".+".join(map(re.escape, pieces)), json.dumps(value, sort_keys=True)))


def restore_paths(value: Any) -> Any:
    """Earlier releases redacted paths too. One is put back if a secret from here makes it exist."""
    if isinstance(value, dict):
        return {key: restore_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(restore_paths, value))
    if not isinstance(value, str) or MARK not in value:
        return value
    # What follows the last damaged part may be a pattern, or a function's name.
    damaged = re.sub(r"[/:][^\]]*$", "", value)
    fitting = (one for one in environment_secrets() if _is_path(damaged.replace(MARK, one)))
    return value.replace(MARK, next(fitting, MARK))


def copy_redacted(output: IO[bytes], write: Callable[[bytes], object]) -> None:
    """Copies a process's output until it ends."""
    with output:
        for line in bounded_lines(output):
            # On a full disk, keep reading: the process would block on a pipe that nobody drains.
            with suppress(OSError):
                write(redact(line).encode())


def bounded_lines(output: IO[bytes]) -> Iterator[str]:
    """A line that is too long is cut. In pieces, it would hide a secret that spans two."""
    # A progress bar ends its lines with \r, which this too takes for an ending, and keeps.
    text, is_cut = io.TextIOWrapper(output, "utf-8", "replace", newline=""), False
    try:
        while line := text.readline(LONGEST_LINE):
            was_cut, is_cut = is_cut, len(line) == LONGEST_LINE and line[-1] not in "\r\n"
            if is_cut and not was_cut:
                yield f"{clip(line, LONGEST_LINE - LONGEST_SECRET)} [the rest is left out]\n"
            elif not was_cut:
                yield line
    finally:
        text.detach()


class RedactedStream:
    """Stands in for sys.stderr, where other libraries print their warnings."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def keep_secret(variable: str | None) -> None:
    """Redacts a variable whatever its name, here and in the processes started from now on."""
    if variable and variable in os.environ and variable not in _named_secrets():
        os.environ[NAMED_SECRETS] = ",".join([*_named_secrets(), variable])
        environment_secrets.cache_clear()


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_VARIABLE.search(variable))


@cache
def environment_secrets() -> list[str]:
    named, forms = _named_secrets(), set()
    for name, value in os.environ.items():
        if name in named or is_secret_name(name):
            # Output is redacted line by line.
            whole = {value, *map(str.strip, value.splitlines())}
            forms |= {form for form in whole if len(form) >= SHORTEST_SECRET}
    for _ in range(2):  # Such as JSON inside a repr.
        forms |= {escaped for form in forms for escaped in _escapes(form)}
    return sorted(forms, key=len, reverse=True)


def _escapes(text: str) -> set[str]:
    raw, in_json = text.encode(errors="surrogateescape"), json.dumps(text)[1:-1]
    in_urls = {quote(raw), quote(raw, safe=""), quote_plus(raw), quote(raw, safe="!'()*")}
    return {
        *in_urls,
        *(re.sub(r"%\w\w", lambda found: found[0].lower(), one) for one in in_urls),
        *(in_json, in_json.replace("/", "\\/"), json.dumps(text, ensure_ascii=False)[1:-1]),
        # repr escapes ' only in text that holds " too.
        *(repr(text)[1:-1], repr(f'"{text}')[2:-1], repr(raw)[2:-1]),
        *(ascii(text)[1:-1], ascii(f'"{text}')[2:-1], html.escape(text)),
    }


def _named_secrets() -> list[str]:
    return [name for name in os.environ.get(NAMED_SECRETS, "").split(",") if name]

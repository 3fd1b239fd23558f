"""Which files are the user's own, and which of those must not be copied."""

import os
import re
import sysconfig
from pathlib import Path

from flash.redact import holds_secret, redact

SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_SETTINGS_CHARACTERS = 1 << 16
_INSTALLED = {
    f"{form(folder)}/"
    for folder in (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
    for form in (os.path.abspath, os.path.realpath)
}
_WORDS = r"secrets?|passwords?|passwd|credentials?|creds|token|(?:api|access|private)[_-]?keys?"
_SECRET_NAME = re.compile(
    rf"(?i)(?:^|[_.-])(?:{_WORDS})(?:$|[_.-])|^keys?(?:$|\.)|^id_[a-z0-9]+$"
    r"|\.(?:env|key|pem|p12|pfx|jks)$"
)
# A module such as password_game.py is judged by its text.
_SECRET_MODULE = re.compile(
    r"(?i)(?:my_|local_|_)?(?:secrets?|credentials|creds|(?:api_?)?keys)(?:_local)?\.\w+"
)
_SECRET_TEXT = re.compile(
    rf"(?i)(?:{_WORDS}|[_-]key)[\"']?\s*[:=]\s*[\"'](?=[\w+/=.-]*\d)[\w+/=.-]{{8,}}[\"']"
)
# Outside code, a value needs no quotes, and a key may have a file to itself.
_SECRET_DATA = re.compile(
    rf"(?im)(?:(?:^|[{{,])[ \t\"'\w.-]{{0,40}}(?:{_WORDS}|[_-]key)[\"']?[ \t]*[:=][ \t]*\S)"
    r"|\A\s*[\w+/=.-]{16,4096}\s*\Z"
)


def is_local(path: str | Path) -> bool:
    """Whether it is outside Python, Flash and the installed packages."""
    text = f"{path}/"
    is_a_package = "/site-packages/" in text or "/dist-packages/" in text
    return not (is_a_package or text.startswith(tuple(_INSTALLED)))


def is_secret(name: str, content: bytes) -> bool:
    text = content.decode(errors="replace")
    if name.endswith(SCRIPT_SUFFIXES):
        found = _SECRET_MODULE.fullmatch(name) or _SECRET_TEXT.search(text)
    else:
        found = _SECRET_NAME.search(name) or _SECRET_DATA.search(text[:_SETTINGS_CHARACTERS])
    return bool(found) or "PRIVATE KEY-----" in text or holds_secret(text)


def without_secrets(content: bytes) -> bytes:
    return _SECRET_TEXT.sub("", redact(content.decode(errors="replace"))).encode()

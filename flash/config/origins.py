"""Where each value came from, so that errors can point there and paths resolve from there."""

from dataclasses import dataclass, field
from pathlib import Path

from flash.errors import InputError
from flash.snapshot.store import Snapshot

COMMAND_LINE = "command line"


@dataclass
class Origins:
    file: Path | None = None
    lines: dict[str, int] = field(default_factory=dict)
    on_top: dict[str, str] = field(default_factory=dict)
    """Keys set over the file, and what set them."""
    snapshot: Snapshot | None = None
    """Has the content of the code that the config names, whose originals may have changed."""
    replaced_snapshot: Snapshot | None = None
    """The run's own, when the user's files are taken in its place."""
    idle: tuple[str, ...] = ()
    """The starts of keys that a resumed run never reads, so their files may be gone."""

    def place(self, key: str) -> str:
        """'flash.yaml:7' or 'command line', from the key or the nearest section around it."""
        if source := self._source_on_top(key):
            return source
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        if self.file is None:
            return COMMAND_LINE
        return f"{self.file}:{self.lines[key]}" if key else str(self.file)

    def folder(self, key: str) -> Path:
        """What a relative path in this key is relative to."""
        if self.file is None or self._source_on_top(key):
            return Path.cwd()
        return self.file.absolute().parent

    def refuse(self, key: str, message: str) -> InputError:
        return InputError(f"{self.place(key)}: {message}")

    def _source_on_top(self, key: str) -> str | None:
        for name, source in reversed(self.on_top.items()):
            is_new_section = name.startswith(f"{key}.") and key not in self.lines
            if f"{key}.".startswith(f"{name}.") or is_new_section:
                return source
        return None

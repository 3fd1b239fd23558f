"""Which of the user's files a job needs, and getting them to the worker."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import count
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from flash.config.load import LoadedConfig
from flash.config.paths import data_files, split_environment
from flash.config.rules import reward_of
from flash.data.readers.sources import read_source
from flash.data.rows import ReadLog
from flash.errors import InputError
from flash.plan.gpus import MIB
from flash.plan.settings import gib
from flash.workers.hosting import shipped
from flash.workers.remote.order import job_file
from flash.workers.remote.store import Source, Store

PART_BYTES = 64 * MIB
LARGEST_ENVIRONMENT = 256 * MIB
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_TEACHER_KEYS = ("teacher.model", "teacher.tokenizer")
_NEVER_SENT = (".*", "__pycache__", "node_modules")
# A folder with one of these is a run, a virtual environment or a model.
_NOT_CODE = ("run.json", "pyvenv.cfg", "conda-meta", "*.safetensors")
_STORED_AS_IS = (".safetensors", ".bin", ".gz", ".parquet", *IMAGE_SUFFIXES)


@dataclass(frozen=True)
class Cargo:
    keys: list[str]
    """The config's keys that name some of the files."""
    files: list[Path]
    requirements: str | None

    @property
    def size(self) -> int:
        return _size(self.files)


def path_keys(loaded: LoadedConfig) -> dict[str, str]:
    """The keys that name a file or a folder, as opposed to something on the Hub or built in."""
    config = loaded.config
    keys = ["model", "data.train", "data.eval", "lora.init_from", "environment", *_TEACHER_KEYS]
    values = {key: attrgetter(key)(config) or "" for key in keys}
    if config.teacher.url:
        del values["teacher.model"]  # The name that it is served under.
    return {key: value for key, value in values.items() if Path(value).is_absolute()}


def gather(loaded: LoadedConfig, run: Path | None = None) -> Cargo:
    """A run's own files travel apart, so nothing in `run` is among these."""
    worker = loaded.config.worker
    named = {key: path for key, path in path_keys(loaded).items() if not worker.is_mounted(path)}
    files: set[Path] = set()
    try:
        for key, path in named.items():
            files.update(_files_of(key, path, loaded))
        for path in worker.include:
            files.update(_included(Path(path), loaded))
        if requirements := _requirements(loaded):
            files.add(requirements)
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot be sent ({error.strerror}). Mend it, or list it in "
            "worker.exclude."
        ) from None
    if loaded.origins.file:  # It may hold a secret, and its values travel in the order.
        files.discard(Path(os.path.normpath(loaded.origins.file.absolute())))
    kept = (f for f in files if not ((run and f.is_relative_to(run)) or worker.is_mounted(str(f))))
    return Cargo(list(named), sorted(kept), str(requirements) if requirements else None)


def send(cargo: Cargo, store: Store, job: str) -> None:
    with TemporaryFile() as file:
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            for path in cargo.files:
                how = zipfile.ZIP_STORED if path.suffix in _STORED_AS_IS else zipfile.ZIP_DEFLATED
                try:
                    archive.write(path, str(path).lstrip("/"), how, compresslevel=1)
                except (OSError, UnicodeError) as error:
                    raise InputError(
                        f"{path}: cannot be sent ({error}). Mend it, or list it in worker.exclude."
                    ) from None
        file.seek(0)
        for number, part in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
            store.write(_part(job, number), part)


def receive(store: Source, job: str, folder: Path) -> int:
    """Returns how many parts there were."""
    with TemporaryFile(dir=folder) as file:
        for number in count():
            if (part := store.read(_part(job, number))) is None:
                break
            file.write(part)
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                path = Path(archive.extract(entry, shipped(folder)))
                path.chmod(entry.external_attr >> 16 & 0o777 | 0o600)
    return number


def discard(store: Store, job: str, parts: int) -> None:
    for number in range(parts):
        store.delete(_part(job, number))


def _part(job: str, number: int) -> str:
    return job_file(job, f"files.zip.{number}")


def _files_of(key: str, value: str, loaded: LoadedConfig) -> Iterable[Path]:
    if key == "environment":
        return _environment(Path(split_environment(value)[0]), loaded)
    if key.startswith("data."):
        return [*data_files(value), *_images(value, loaded)]
    files = [path for path in Path(value).iterdir() if path.is_file() and path.name[0] != "."]
    is_unused = key == "teacher.tokenizer" or (key in _TEACHER_KEYS and loaded.algorithm != "opd")
    if is_unused:
        skipped = ["*.safetensors", "*.bin"]
    else:
        has_safetensors = any(path.suffix == ".safetensors" for path in files)
        skipped = ["optimizer.*", "consolidated*", "*.gguf", *["*.bin"] * has_safetensors]
    return [path for path in files if not _matches(path.name, skipped)]


def _environment(file: Path, loaded: LoadedConfig) -> list[Path]:
    """Its whole folder, since it may import, read or start anything beside it."""
    if reward_of(loaded.algorithm, loaded.config) is None:
        return [file]
    files = list(_walk(file.parent, loaded.config.worker.exclude))
    data = (path for key, path in path_keys(loaded).items() if key.startswith("data."))
    sent_anyway = {path for source in data for path in data_files(source)}
    others = [f for f in files if f not in sent_anyway and f.suffix.lower() not in IMAGE_SUFFIXES]
    if _size(others) > LARGEST_ENVIRONMENT:
        largest = max(others, key=lambda path: path.stat().st_size)
        raise loaded.origins.refuse(
            "environment",
            f"its folder is sent to the worker, and {file.parent} holds {gib(_size(others))}; "
            f"the largest file is {largest}. Give it a folder of its own, or list what it does "
            "not need in worker.exclude. worker.include has no limit.",
        )
    return [file, *files]


def _images(source: str, loaded: LoadedConfig) -> Iterator[Path]:
    """Those that rows name by a path relative to their file."""
    tables = read_source(source, loaded.config.data, loaded.config.data.split, ReadLog())
    for file, rows in zip(data_files(source), tables, strict=True):
        for text in (text for row in rows for text in _texts(row.values)):
            if text[-5:].lower().endswith(IMAGE_SUFFIXES) and not text.startswith("/"):
                path = os.path.normpath(file.parent / text)
                if os.path.isfile(path):  # noqa: PTH113 (Path raises for a long text.)
                    yield Path(path)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _included(path: Path, loaded: LoadedConfig) -> Iterable[Path]:
    if not path.exists():
        raise loaded.origins.refuse("worker.include", f"worker.include: {path} does not exist.")
    return _walk(path, loaded.config.worker.exclude, ()) if path.is_dir() else [path]


def _requirements(loaded: LoadedConfig) -> Path | None:
    if given := loaded.config.worker.requirements:
        if not Path(given).is_file():
            problem = f"worker.requirements names {given}, which is not a file."
            raise loaded.origins.refuse("worker.requirements", problem)
        return Path(given)
    environment = Path(split_environment(reward_of(loaded.algorithm, loaded.config) or "")[0])
    beside = environment.parent / "requirements.txt"
    is_left_out = _matches(beside.name, loaded.config.worker.exclude)
    return beside if beside.is_absolute() and beside.is_file() and not is_left_out else None


def _walk(root: Path, exclude: list[str], not_code: Iterable[str] = _NOT_CODE) -> Iterator[Path]:
    def within(folder: Path, above: set[Path]) -> Iterator[Path]:
        for path in folder.iterdir():
            names = (path.name, path.relative_to(root).as_posix())
            if any(_matches(name, [*_NEVER_SENT, *exclude]) for name in names):
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in above and not _holds(path, not_code):
                yield from within(path, above | {path.resolve()})

    return within(root, {root.resolve()})


def _holds(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern.rstrip("/")) for pattern in patterns)


def _size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)

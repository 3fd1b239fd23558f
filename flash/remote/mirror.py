"""Keeps a copy of a run directory in a store, and brings it out again.

The manifest is written last, and names only what is already there. So a copy that is cut short at
any moment leaves the one before it whole.

Weights keep their own names. Every other file changes as the run goes on, and is kept as blocks
that are named by their content: a log that grows costs only its last block again.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from flash.remote.store import Source, Store, Unreachable
from flash.runs.directory import RunDirectory, atomic_folder

MANIFEST = ".flash/manifest.json"
BLOCK_BYTES = 1 << 20
TRIES = 4
_NAME = r"[^./\0][^/\0]*"
_WEIGHTS = re.compile(rf"(checkpoints/step-[^/\0]+|adapter(-step-[^/\0]+)?|start)/{_NAME}")
_CODE = re.compile(r"code/\d+(/(?!\.\.?(/|$))[^/\0]+)+")
_RECORDS = re.compile(rf"(?!remote\.json$)(logs/)?{_NAME}|{_CODE.pattern}")

Manifest = dict[str, list[str]]
"""Each file's blocks, by their digests."""


class _ChangedWhileRead(Exception):
    """The other side went on while its files were being read."""


def read_manifest(store: Source) -> Manifest:
    try:
        manifest: Manifest = dict(json.loads(store.read(MANIFEST) or b"{}"))
    except (ValueError, TypeError):
        raise Unreachable(f"The stored run's {MANIFEST} is damaged.") from None
    # A name must not lead out of the run's directory.
    return {n: b for n, b in manifest.items() if _WEIGHTS.fullmatch(n) or _RECORDS.fullmatch(n)}


def checkpoint_steps(manifest: Manifest) -> list[int]:
    found = (re.match(r"checkpoints/step-(\d+)/", name) for name in manifest)
    return sorted({int(step[1]) for step in found if step})


def push(run: RunDirectory, store: Store, is_last: bool = False) -> None:
    """The last push also leaves each record whole under its own name, for other programs."""
    old = read_manifest(store)
    sent: set[str] = set()
    for tries_left in reversed(range(TRIES)):
        try:
            new = _send(run, store, old, sent)
            break
        except FileNotFoundError:  # A checkpoint was pruned meanwhile.
            if not tries_left:
                raise
    if new != old:
        store.write(MANIFEST, json.dumps(new).encode())
    for name in (_stored_names(old) | sent) - _stored_names(new):
        store.delete(name)
    for name in filter(_RECORDS.fullmatch, new if is_last else ()):
        store.write(name, (run.path / name).read_bytes())


def pull(store: Source, run: RunDirectory, wants: Callable[[str], bool]) -> Manifest:
    """Brings every record, and the folders of weights that are wanted, to the stored state."""
    for _ in range(TRIES):
        manifest = read_manifest(store)
        with suppress(_ChangedWhileRead):
            _fetch(store, run, manifest, wants)
            return manifest
    raise Unreachable("The stored run kept changing while it was read, or is damaged.")


def _send(run: RunDirectory, store: Store, old: Manifest, sent: set[str]) -> Manifest:
    new, present = {}, _stored_names(old)
    for name in _files(run):
        path = run.path / name
        new[name] = _digests(path)
        if new[name] == old.get(name):
            continue
        if _WEIGHTS.fullmatch(name):
            store.write(name, path.read_bytes())
            sent.add(name)
            continue
        # Read again, since it may have grown, and the manifest must name what was sent.
        new[name] = []
        for block in _blocks(path):
            new[name].append(digest := _digest(block))
            if _block_name(digest) not in present | sent:
                store.write(_block_name(digest), block)
                sent.add(_block_name(digest))
    return new


def _files(run: RunDirectory) -> Iterator[str]:
    """In this order, a state never comes without its weights, nor a checkpoint without its
    metrics."""
    if run.record_file.is_file():
        yield run.record_file.name
        yield from _matching(run, _WEIGHTS)
        yield from (name for name in _matching(run, _RECORDS) if name != run.record_file.name)


def _matching(run: RunDirectory, pattern: re.Pattern[str]) -> list[str]:
    depths = ("*", "*/*", "checkpoints/*/*", "code/*/**/*")
    paths = (path for depth in depths for path in run.path.glob(depth))
    names = (path.relative_to(run.path).as_posix() for path in paths if not path.is_dir())
    return sorted(filter(pattern.fullmatch, names))


def _fetch(
    store: Source, run: RunDirectory, manifest: Manifest, wants: Callable[[str], bool]
) -> None:
    stored = _by_folder(list(filter(_WEIGHTS.fullmatch, manifest)))
    for folder in filter(wants, stored):
        if any(_digests_if_any(run.path / name) != manifest[name] for name in stored[folder]):
            _fetch_weights(store, run.path / folder, {n: manifest[n] for n in stored[folder]})
    for name in sorted(filter(_RECORDS.fullmatch, manifest), key=run.record_file.name.__eq__):
        _fetch_record(store, run.path / name, manifest[name])
    for name in set(_matching(run, _CODE)) - manifest.keys() if manifest else ():
        (run.path / name).unlink()
    for folder in _by_folder(_matching(run, _WEIGHTS)).keys() - stored.keys():
        # The worker was given all of them, so it has since pruned this one or set it aside.
        if manifest and wants(folder):
            shutil.rmtree(run.path / folder)


def _fetch_weights(store: Source, target: Path, files: Manifest) -> None:
    with atomic_folder(target) as draft:
        for name, digests in files.items():
            if (data := store.read(name) if digests else b"") is None:
                raise _ChangedWhileRead
            (path := draft / Path(name).name).write_bytes(data)
            if list(map(_digest, _blocks(path))) != digests:
                raise _ChangedWhileRead
        shutil.rmtree(target, ignore_errors=True)


def _fetch_record(store: Source, path: Path, digests: list[str]) -> None:
    def block(digest: str) -> bytes:
        data = store.read(_block_name(digest))
        if data is None or _digest(data) != digest:
            raise _ChangedWhileRead
        return data

    if (own := _digests_if_any(path)) == digests:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix not in (".jsonl", ".log"):
        draft = path.with_name(f".{path.name}.draft")
        draft.write_bytes(b"".join(map(block, digests)))
        draft.replace(path)
        return
    # In place, so that whoever follows the file never sees it shrink for no reason.
    same = next((n for n, d in enumerate(own or []) if digests[n : n + 1] != [d]), len(own or []))
    path.touch()
    with path.open("r+b") as file:
        file.seek(min(same * BLOCK_BYTES, path.stat().st_size))
        file.writelines(map(block, digests[same:]))
        file.truncate()


def _by_folder(names: list[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for name in names:
        folders.setdefault(name.rpartition("/")[0], []).append(name)
    return folders


def _stored_names(manifest: Manifest) -> set[str]:
    records = (digests for name, digests in manifest.items() if not _WEIGHTS.fullmatch(name))
    blocks = {_block_name(digest) for digests in records for digest in digests}
    return blocks | set(filter(_WEIGHTS.fullmatch, manifest))


def _digests_if_any(path: Path) -> list[str] | None:
    return _digests(path) if path.is_file() else None


def _digests(path: Path) -> list[str]:
    facts = path.stat()
    if facts.st_size <= BLOCK_BYTES:  # Two quick writes can have the same size and date.
        return list(map(_digest, _blocks(path)))
    return _remembered_digests(path, (facts.st_ino, facts.st_size, facts.st_mtime_ns))


@lru_cache(maxsize=512)
def _remembered_digests(path: Path, _version: tuple[int, int, int]) -> list[str]:
    return list(map(_digest, _blocks(path)))


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block
            if len(block) < BLOCK_BYTES:
                return  # What is appended from now on would start in the middle of a block.


def _digest(block: bytes) -> str:
    return hashlib.sha256(block).hexdigest()[:24]


def _block_name(digest: str) -> str:
    return f".flash/blocks/{digest}"

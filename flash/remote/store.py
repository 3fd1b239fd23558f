"""Where the two sides leave files for each other: object storage through fsspec, or a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import fsspec

from flash.errors import FlashError, InputError, first_line


class Unreachable(FlashError):
    """A worker or its storage gave no answer. That says nothing about the run."""


class Source(Protocol):
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""


class Store(Source, Protocol):
    def write(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all."""

    def delete(self, name: str) -> None: ...


def open_store(location: str) -> Store:
    path = location.removeprefix("file://")
    return ObjectStore(location) if "://" in path else FolderStore(Path(path))


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, name: str) -> bytes | None:
        with _trying("read", self._folder), suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        path = self._folder / name
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.draft")
        with _trying("write to", self._folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(data)
            draft.replace(path)

    def delete(self, name: str) -> None:
        with _trying("write to", self._folder):
            (self._folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self._folder / name).parent.rmdir()


class ObjectStore:
    def __init__(self, url: str) -> None:
        try:
            # The other side changes the files, so nothing about them may be remembered.
            self._files, self._root = fsspec.core.url_to_fs(
                url, use_listings_cache=False, skip_instance_cache=True
            )
        except (ImportError, ValueError) as error:
            raise InputError(
                f"worker.storage: {url} cannot be opened: {first_line(error)}. Flash's 'storage' "
                "extra adds s3:// and gs://."
            ) from None
        self._url = url

    def read(self, name: str) -> bytes | None:
        with _trying("read", self._url), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        return None

    def write(self, name: str, data: bytes) -> None:
        with _trying("write to", self._url):
            self._files.pipe_file(f"{self._root}/{name}", data)

    def delete(self, name: str) -> None:
        with _trying("write to", self._url), suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")


@contextmanager
def _trying(action: str, place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each storage library has errors of its own.
        raise Unreachable(
            f"Flash cannot {action} {place}: {first_line(error)}\n  Check that it exists, and "
            "the network and the credentials. A worker gets those through worker.secrets."
        ) from None

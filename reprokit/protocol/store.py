"""Recorded tensor data on disk, one file of raw bytes for each distinct content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


def key_of(data: bytes | memoryview) -> str:
    return hashlib.sha1(data).hexdigest()[:16]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, key: str) -> Path:
        return self.folder / key

    def has(self, key: str) -> bool:
        return self.path(key).exists()

    def put(self, data: bytes | memoryview) -> str:
        return self.put_as(key_of(data), [data])

    def put_as(self, key: str, pieces: Iterable[bytes | memoryview]) -> str:
        """The pieces are read only if the key is new."""
        if not self.has(key):
            self.folder.mkdir(exist_ok=True)  # not its parents: they may just have been cleaned up
            with replacing(self.path(key)) as file:
                file.writelines(pieces)
        return key

    def get(self, key: str) -> bytes:
        return self.path(key).read_bytes()

    def keys(self) -> set[str]:
        return {path.name for path in self.folder.glob("[!.]*")}

    def copy_to(self, other: Store, keys: set[str]) -> None:
        other.folder.mkdir(parents=True, exist_ok=True)
        for key in keys - other.keys():
            try:
                os.link(self.path(key).resolve(), other.path(key))
            except OSError:  # it is on another disk
                with self.path(key).open("rb") as source, replacing(other.path(key)) as copy:
                    shutil.copyfileobj(source, copy)

    def include(self, other: Store) -> None:
        """Link to all files of another store, which stays where it is."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for key in other.keys() - self.keys():
            self.path(key).symlink_to(other.path(key).absolute())

    def keep_only(self, keys: set[str]) -> None:
        for path in self.folder.glob("*"):
            if path.name not in keys:
                path.unlink()

"""A process's end of the inbox."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import pickle
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, monotonic_ns

from reprokit.protocol import events, redaction
from reprokit.protocol.inbox import (
    CLOSED,
    COUNTS,
    EVENT,
    FIRST_SITE,
    MOST_UNTESTED_BYTES,
    SERIALS,
    STATUS,
    Phase,
    Status,
)
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import LARGE_TENSOR

_MOST_PARCELS = 4000
_MOST_WAITING_BYTES = 12 * 2**30  # or a quarter of the free disk
_SPARED_BYTES, _SPARED_SHARE = 2**30, 0.1  # the smaller of these is left free for the program's own files


@dataclass(frozen=True)
class _Parcel(Store):
    """Links to the data that an earlier parcel or the supervisor still has."""

    holders: Callable[[str], list[Path]]

    def has(self, key: str) -> bool:
        for folder in () if super().has(key) else self.holders(key):
            with contextlib.suppress(OSError):
                self.folder.mkdir(exist_ok=True)
                os.link(folder / key, self.path(key))
        return super().has(key)


class Outbox:
    def __init__(self, folder: Path, store: Path | None = None) -> None:
        self.folder, self.process, self._store = folder, os.getpid(), store
        self._holders: dict[str, Path] = {}  # of large data, among the waiting parcels
        self.calls, self.graph, self.phase, self.disk_full = 0, 0, Phase.OUTSIDE, False
        self.counts = memoryview(bytearray(8 * COUNTS)).cast("q")
        self.sites: dict[str, int | None] = {}  # each with the place of its count
        self.is_open = False
        self._status: mmap.mmap | None = None
        self._surroundings: events.Surroundings | None = None
        self._serials = itertools.count(monotonic_ns())
        self._waiting: deque[tuple[Path, int, object]] = deque()  # parcels that the supervisor may not have taken yet

    def open(self) -> None:
        """Map the files of numbers, before the first call. After an exec, which keeps the process id, they go on."""
        self.is_open = True
        self._status = self._mapped("status", STATUS.size)
        self.calls = Status(*STATUS.unpack(self._status)).calls
        self.counts = memoryview(self._mapped("counts", 8 * COUNTS)).cast("q")

    def _mapped(self, name: str, size: int) -> mmap.mmap:
        with (self.folder / f"{name}-{os.getpid()}").open("a+b", buffering=0) as file:
            if name == "status":
                fcntl.flock(file, fcntl.LOCK_EX)  # the mapping keeps it
            file.write(bytes(size - file.tell()))
            return mmap.mmap(file.fileno(), size)

    def next_serial(self) -> int:
        self.counts[SERIALS] += 1
        return self.counts[SERIALS]

    def count_call(self, site: str) -> bool:
        """Count a call, and tell whether it is the site's first."""
        if is_new := site not in self.sites:
            self.sites[site] = next((at for at in range(FIRST_SITE, COUNTS) if not self.counts[at]), None)
        if (at := self.sites[site]) is not None:
            self.counts[at] += 1
        return is_new

    def close(self) -> None:
        if self._status is not None:
            self._status.close()
            self._status = None

    def set_status(self, phase: Phase, graph: int = 0) -> None:
        self.phase, self.graph = phase, graph
        if self._status is not None:
            STATUS.pack_into(self._status, 0, self.calls, graph, phase, monotonic(), self.disk_full)

    def post(self, event: object, tag: object = None) -> None:
        self.post_with_data(lambda store: event, tag=tag)

    def post_surroundings(self, sources: tuple[str, ...] = ()) -> None:
        """A launcher or the program itself may have set variables that the supervisor lacks."""
        event = events.Surroundings(redaction.values_of(os.environ, sys.argv[1:]), sources)
        if event != self._surroundings:
            self.post(event)
            self._surroundings = event

    def new_parcel(self) -> Store:
        """Return a store for the tensors of an event that is posted later."""
        return _Parcel(self.folder / f".parcel-{os.getpid()}-{next(self._serials)}", self._holders_of)

    @contextlib.contextmanager
    def writing(self, expected_bytes: int) -> Iterator[None]:
        """Raise unless the disk can spare that much, and remember if it runs full."""
        try:
            disk = shutil.disk_usage(self.folder)
            if disk.free - expected_bytes < min(_SPARED_BYTES, disk.total * _SPARED_SHARE):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield
        except OSError as error:
            self.disk_full |= error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise

    def post_with_data(
        self, make: Callable[[Store], object], expected_bytes: int = 0, tag: object = None, parcel: Store | None = None
    ) -> None:
        """Post the event that `make` returns, with the tensors that it has put in the store."""
        parcel, posted = parcel or self.new_parcel(), self.folder / f"parcel-{os.getpid()}-{next(self._serials):020}"
        try:
            with self.writing(expected_bytes):
                parcel.folder.mkdir(exist_ok=True)
                parcel.path(EVENT).write_bytes(pickle.dumps(make(parcel)))
                files = {file.name: file.stat() for file in os.scandir(parcel.folder)}
                self._holders.update({key: posted for key, file in files.items() if file.st_size >= LARGE_TENSOR})
                own_bytes = sum(file.st_size for file in files.values() if file.st_nlink == 1)
                self._waiting.append((parcel.folder.rename(posted), own_bytes, tag))
        except BaseException:
            shutil.rmtree(parcel.folder, ignore_errors=True)
            raise

    def _holders_of(self, key: str) -> list[Path]:
        return [folder for folder in (self._holders.get(key), self._store) if folder]

    def withdraw(self, tag: object) -> bool:
        """Take back the parcels with this tag, unless the supervisor has begun on them. Tell whether any were."""
        entries = [entry for entry in list(self._waiting) if entry[2] == tag]
        for entry in entries:
            try:
                shutil.rmtree(entry[0].rename(entry[0].with_name(f".{entry[0].name}")))
            except FileNotFoundError:
                return False
            self._waiting.remove(entry)
        return bool(entries)

    def is_unwanted(self) -> bool:
        return (self.folder / CLOSED).exists()

    def is_crowded(self) -> bool:
        """Tell whether the supervisor is so far behind that no more should be recorded for now."""
        with contextlib.suppress(IndexError):
            while not self._waiting[0][0].exists():
                self._waiting.popleft()
        if not (waiting := list(self._waiting)):
            self._holders.clear()
        size = sum(size for _, size, _ in waiting)
        is_large = size > _MOST_WAITING_BYTES or (
            size > MOST_UNTESTED_BYTES and 3 * size > shutil.disk_usage(self.folder).free
        )
        return len(waiting) > _MOST_PARCELS or is_large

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
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from reprokit.protocol import events, redaction
from reprokit.protocol.inbox import CLOSED, EVENT, MOST_UNTESTED_BYTES, STATUS, Phase
from reprokit.protocol.store import Store

_MOST_PARCELS = 4000
_SPARED_BYTES, _SPARED_SHARE = 2**30, 0.1  # the smaller of these is left free for the program's own files


class Outbox:
    def __init__(self, folder: Path) -> None:
        self.folder, self.process = folder, os.getpid()
        self.calls, self.graph, self.phase, self.disk_full = 0, 0, Phase.OUTSIDE, False
        self._status: mmap.mmap | None = None
        self._surroundings: events.Surroundings | None = None
        self._serials = itertools.count()
        self._waiting: deque[tuple[Path, int]] = deque()  # parcels that the supervisor may not have taken yet

    def open(self) -> None:
        """Make the status file, before the first call."""
        if self._status is None:
            with (self.folder / f"status-{os.getpid()}").open("w+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # the mapping keeps it
                file.write(bytes(STATUS.size))
                self._status = mmap.mmap(file.fileno(), STATUS.size)

    def close(self) -> None:
        if self._status is not None:
            self._status.close()
            self._status = None

    def set_status(self, phase: Phase, graph: int = 0) -> None:
        self.phase, self.graph = phase, graph
        if self._status is not None:
            STATUS.pack_into(self._status, 0, self.calls, graph, phase, time.monotonic(), self.disk_full)

    def post(self, event: object) -> None:
        self.post_with_data(lambda store: event)

    def post_surroundings(self, sources: tuple[str, ...] = ()) -> None:
        """A launcher or the program itself may have set variables that the supervisor lacks."""
        event = events.Surroundings(redaction.values_of(os.environ, sys.argv[1:]), sources)
        if event != self._surroundings:
            self.post(event)
            self._surroundings = event

    def post_with_data(self, make: Callable[[Store], object], expected_bytes: int = 0) -> None:
        """Post the event that `make` returns, with the tensors that it has put in the store."""
        name = f"parcel-{os.getpid()}-{next(self._serials):012}"
        partial = self.folder / f".{name}"
        try:
            self._check_room(expected_bytes)
            partial.mkdir()
            (partial / EVENT).write_bytes(pickle.dumps(make(Store(partial))))
            self._waiting.append((partial.rename(self.folder / name), expected_bytes))
        except BaseException as error:
            shutil.rmtree(partial, ignore_errors=True)
            self.disk_full |= getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            raise

    def _check_room(self, wanted: int) -> None:
        disk = shutil.disk_usage(self.folder)
        if disk.free - wanted < min(_SPARED_BYTES, disk.total * _SPARED_SHARE):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def is_unwanted(self) -> bool:
        return (self.folder / CLOSED).exists()

    def is_crowded(self) -> bool:
        """Tell whether the supervisor is so far behind that no more should be recorded for now."""
        with contextlib.suppress(IndexError):
            while not self._waiting[0][0].exists():
                self._waiting.popleft()
        waiting = list(self._waiting)
        return len(waiting) > _MOST_PARCELS or sum(size for _, size in waiting) > MOST_UNTESTED_BYTES

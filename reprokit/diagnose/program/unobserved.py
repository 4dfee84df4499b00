"""Notice a Python of the program's that uses torch and has lost the recorder, as by a new PYTHONPATH."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.25  # importing torch takes longer
_OF_THE_COMPILER = re.compile(rb"torch[./]_inductor|LoadLibrary|\bCDLL\b")  # its workers, and its probes of the CPU


class UnobservedWatch:
    def __init__(self, inbox: Path) -> None:
        self.commands: dict[str, None] = {}
        self._mark, self._closed = os.fsencode(inbox.resolve()), threading.Event()
        self._settled: set[tuple[int, bytes]] = set()

    def start(self, root: int) -> None:
        threading.Thread(target=self._watch, args=(root,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, root: int) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            self._look_below(root)

    def _look_below(self, parent: int) -> None:
        for pid in _children(parent):
            with contextlib.suppress(OSError):  # it has ended
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                if not _OF_THE_COMPILER.search(command):
                    self._look_at(pid, command)
                    self._look_below(pid)

    def _look_at(self, pid: int, command: bytes) -> None:
        if (pid, command) in self._settled:
            return
        maps = Path(f"/proc/{pid}/maps").read_bytes()
        if b"libtorch_python" in maps:
            self._settled.add((pid, command))
            if self._mark not in maps:
                self.commands[shlex.join(os.fsdecode(command).rstrip("\0").split("\0"))[:200]] = None


def _children(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):  # that thread has ended
                yield from map(int, file.read_text().split())

"""Notice a Python of the program's that uses torch and has no recorder, as after a new PYTHONPATH.

This file is also run as a script, so it imports nothing of reprokit's.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from time import clock_gettime_ns, sleep

_SECONDS_BETWEEN_LOOKS = 0.25  # importing torch takes longer
# The compiler's workers, its probes of the CPU, and reprokit's workers
_OF_A_TOOL = re.compile(rb"torch[./]_inductor|LoadLibrary|\bCDLL\b|reprokit\.capture\.worker_main")


class UnobservedWatch:
    """An observed process has mapped a file of the marking folder, which a fork keeps and an exec does not."""

    def __init__(self, marking: Path) -> None:
        self.commands: dict[str, None] = {}
        self._mark, self._closed = os.fsencode(marking.resolve()), threading.Event()
        self._settled: set[tuple[int, bytes]] = set()

    def start(self, root: int) -> None:
        threading.Thread(target=self._watch, args=(root,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, root: int) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            for _, command in self.new_below(root):
                self.commands[_spelled(command)] = None

    def new_below(self, parent: int) -> Iterator[tuple[int, bytes]]:
        """Yield each unobserved process and its command line once."""
        for pid in _children(parent):
            with contextlib.suppress(OSError):  # it has ended
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                if not _OF_A_TOOL.search(command):
                    if self._is_newly_unobserved(pid, command):
                        yield pid, command
                    yield from self.new_below(pid)

    def _is_newly_unobserved(self, pid: int, command: bytes) -> bool:
        maps = b"" if (pid, command) in self._settled else Path(f"/proc/{pid}/maps").read_bytes()
        if b"libtorch_python" not in maps:
            return False
        self._settled.add((pid, command))
        return self._mark not in maps


class OwnChildrenWatch:
    """Watches this process from another, since a thread here would meet the mocks and profilers of the user's tests."""

    def __init__(self, scratch: Path) -> None:
        (marking := scratch / "marking").mkdir()
        (marking / "mark").write_bytes(b"!")
        with (marking / "mark").open("rb") as mark, (marking / "found").open("wb") as found:
            self._mapping = mmap.mmap(mark.fileno(), 1, access=mmap.ACCESS_READ)
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid()), marking],
                stdin=subprocess.DEVNULL,
                stdout=found,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._found = (marking / "found").open("rb", buffering=0)
        self._cpu_times: dict[tuple[int, str], int] = {}

    def take(self) -> list[str]:
        """Return the unobserved commands that have run since the last time. A fixture's may serve many tests."""
        lines = (line.partition(" ") for line in os.fsdecode(self._found.readall()).split("\0")[:-1])
        before, self._cpu_times = self._cpu_times | {(int(pid), command): -1 for pid, _, command in lines}, {}
        for pid, command in before:
            with contextlib.suppress(OSError):  # it has ended
                self._cpu_times[pid, command] = clock_gettime_ns(~pid << 3 | 2)  # Linux's clock_getcpuclockid
        return [process[1] for process in before if before[process] != self._cpu_times.get(process)]

    def close(self) -> None:
        with self._process, self._found, self._mapping:
            self._process.kill()


def _spelled(command: bytes) -> str:
    return shlex.join(os.fsdecode(command).rstrip("\0").split("\0"))[:200]


def _children(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):  # that thread has ended
                yield from map(int, file.read_text().split())


def _watch_parent(parent: int, watch: UnobservedWatch) -> None:
    while os.getppid() == parent:
        for pid, command in watch.new_below(parent):
            os.write(1, os.fsencode(f"{pid} {_spelled(command)}\0"))
        sleep(_SECONDS_BETWEEN_LOOKS)


if __name__ == "__main__":
    _watch_parent(int(sys.argv[1]), UnobservedWatch(Path(sys.argv[2])))

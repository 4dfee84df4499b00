"""Pass the supervisor's signals on to the user's program as they were sent.

The program has a process group of its own, so that what it sends to that group spares the supervisor. A signal that
is sent to the supervisor alone goes to the program's first process. One for the supervisor's group, as from Ctrl-C or
`timeout`, goes to the program's group. One for every process, as from Slurm or systemd, has reached it already.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from reprokit.pool.process import Worker
from reprokit.protocol.environment import ENDING_SIGNALS, OUTSIDE_SIGNALS

_SECONDS_TO_ARRIVE = 0.2  # for a sender that signals several processes in turn

_relays: list[Relay] = []


class _Witness:
    """An idle process, whose death tells that a signal has reached it."""

    def __init__(self, in_our_group: bool) -> None:
        self._in_our_group = in_our_group
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=not self._in_our_group,
        )

    def was_signalled(self) -> bool:
        if has_died := self._process.poll() is not None:
            self.close()
            self._start()
        return has_died

    def close(self) -> None:
        with self._process:
            self._process.kill()


class Relay:
    """Takes signals to one program, until it is closed."""

    def __init__(self, worker: Worker, pid: int) -> None:
        self._worker, self._pid = worker, pid
        self._in_group, self._outside = _Witness(True), _Witness(False)
        self.was_asked_to_end = self.was_killed = False
        _relays.append(self)

    def close(self) -> None:
        _relays.remove(self)
        self._in_group.close()
        self._outside.close()

    def pass_on(self, number: int) -> None:
        to_group, to_all = self._in_group.was_signalled(), self._outside.was_signalled()
        self.was_asked_to_end |= number in ENDING_SIGNALS
        if not to_all:
            self.send(number, to_group)

    def send(self, number: int, to_group: bool) -> None:
        with contextlib.suppress(OSError):
            if to_group and (monitor := self._worker.monitor_pid):
                os.kill(monitor, number)  # which then waits for the whole group
            (os.killpg if to_group else os.kill)(self._pid, number)

    def kill(self) -> None:
        self.was_killed = True
        self._worker.kill()


def handle(interrupt: Callable[[], None], lets_programs_decide: bool) -> None:
    """Install the handlers. A signal that asks for the end calls `interrupt`, unless a running program is to decide."""
    arriving: set[int] = set()
    earlier: set[int] = set()

    def on_signal(number: int, _: object) -> None:
        if number in arriving:
            return
        relays = list(_relays)
        if number == signal.SIGINT and earlier & set(ENDING_SIGNALS):
            for relay in relays:
                relay.kill()
        elif relays:
            arriving.add(number)
            try:
                time.sleep(_SECONDS_TO_ARRIVE)
            finally:  # another signal's handler may raise meanwhile
                for relay in relays:
                    relay.pass_on(number)
                arriving.discard(number)
        earlier.add(number)
        if number in ENDING_SIGNALS and not (relays and lets_programs_decide):
            interrupt()

    for number in OUTSIDE_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, on_signal)

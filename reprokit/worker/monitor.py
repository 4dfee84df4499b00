"""The small parent of each worker, and of the user's program.

It reports how its child ended, and kills all that the child started once the supervisor closes its end of their
socket, or dies.
"""

from __future__ import annotations

import contextlib
import math
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from reprokit.protocol.environment import (
    MEMORY_LIMIT,
    NONE_LEFT,
    OUTSIDE_SIGNALS,
    OVER_THE_LIMIT,
    PROGRAM,
    ROLE,
    WORKER,
    memory_of_the_host,
    own_memory,
)
from reprokit.worker import orphans

_GROWTH, _SPARED_MEMORY = 2**25, 2**28  # a worker that grows by the first must leave the second


def monitor(jobs: int, status: int, serve: Callable[[int], NoReturn]) -> NoReturn:
    os.setsid()  # out of reach of the terminal's Ctrl-C: the supervisor decides what ends
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in (jobs, status):
        os.set_inheritable(descriptor, False)
    role = os.environ.pop(ROLE, None)  # a fork server has none, and its forks may outlive it
    if role:
        orphans.adopt()
    if role != PROGRAM:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A scheduler may signal every process of a job.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, OUTSIDE_SIGNALS)
    pid = os.fork()
    if pid == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.setpgid(0, 0)
        os.close(status)
        serve(jobs)
    os.close(jobs)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # here too, in case the kill comes first

    def kill_when_abandoned() -> None:
        with contextlib.suppress(OSError):
            os.read(status, 1)
        _signal_group(pid, signal.SIGKILL)

    def kill_when_too_large(limit: float) -> None:
        excess.append(_wait_until_too_large(pid, limit))
        _signal_group(pid, signal.SIGKILL)

    excess: list[bytes] = []
    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    if role == WORKER:
        limit = float(os.environ.get(MEMORY_LIMIT) or math.inf)
        threading.Thread(target=kill_when_too_large, args=(limit,), daemon=True).start()
    ended = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if role == PROGRAM:
        _wait_for_signalled_children(pid, ended)
    _signal_group(pid, signal.SIGKILL)
    if role:
        orphans.kill_all()
    with contextlib.suppress(OSError):
        os.write(status, excess[0] if excess else str(ended).encode())
    os._exit(0)


def _wait_until_too_large(pid: int, limit: float) -> bytes:
    """A limit on the address space would break CUDA. With none, the kernel might kill the program to make room."""
    at_last_look = own_memory(pid)
    while (used := own_memory(pid)) <= limit:
        if used > at_last_look + _GROWTH:
            if memory_of_the_host() < _SPARED_MEMORY:
                return NONE_LEFT
            at_last_look = used
        at_last_look = min(at_last_look, used)
        time.sleep(0.02)
    return OVER_THE_LIMIT


def _wait_for_signalled_children(group: int, ended: int) -> None:
    """A shell ends at once on a signal, while the Python that it started may be saving a checkpoint.

    A signal that has gone to the whole group is pending here too.
    """
    if not signal.sigpending() & set(OUTSIDE_SIGNALS):
        if -ended not in OUTSIDE_SIGNALS:
            return
        _signal_group(group, -ended)
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            os.waitpid(-group, 0)


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, number)

"""The worker process. It runs jobs, and on request forks a copy of itself that is just as warm.

Each worker has a small monitor as its parent. The monitor reports how the worker ended, and kills the
worker's whole process group once the supervisor closes its end of their socket, or dies.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from reprokit.model.errors import FULL_DISK, CannotTest, is_full_disk
from reprokit.protocol.environment import MEMORY_LIMIT, OVER_THE_LIMIT, RUNS_CASES, own_memory
from reprokit.protocol.jobs import Fork, Job
from reprokit.recorder import redirect
from reprokit.recorder.values.bytecode import cache_bytecode_of_packages_only
from reprokit.worker import channel, orphans


def main() -> NoReturn:
    jobs, status = map(int, sys.argv[1:3])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Python has now chosen its temporary folder, and with it Inductor's usual cache. What compilers
    # leave behind when they are killed goes to a folder that is removed.
    tempfile.gettempdir()
    os.environ["TMPDIR"] = sys.argv[3]
    redirect.install()
    cache_bytecode_of_packages_only()
    _monitor(jobs, status)


def _monitor(jobs: int, status: int) -> NoReturn:
    os.setsid()  # out of reach of the terminal's Ctrl-C: the supervisor decides what ends
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor in (jobs, status):
        os.set_inheritable(descriptor, False)
    runs_cases = os.environ.pop(RUNS_CASES, None)  # else it is a fork server, whose forks may outlive it
    if runs_cases:
        orphans.adopt()
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        os.close(status)
        _serve(Connection(jobs))
    os.close(jobs)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # here too, in case the kill comes first

    def kill_group() -> None:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def kill_when_abandoned() -> None:
        with contextlib.suppress(OSError):
            os.read(status, 1)
        kill_group()

    def kill_when_too_large(limit: int) -> None:
        # A limit on the address space would break CUDA, and look like a crash.
        while own_memory(pid) <= limit:
            time.sleep(0.02)
        too_large.set()
        kill_group()

    too_large = threading.Event()
    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    if limit := os.environ.get(MEMORY_LIMIT):
        threading.Thread(target=kill_when_too_large, args=(int(limit),), daemon=True).start()
    ended = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    kill_group()
    if runs_cases:
        orphans.kill_all()
    with contextlib.suppress(OSError):
        os.write(status, OVER_THE_LIMIT if too_large.is_set() else str(ended).encode())
    os._exit(0)


def _serve(connection: Connection) -> NoReturn:
    channel.attach(connection)
    try:
        while True:
            job = channel.receive()
            if isinstance(job, Fork):
                _fork(connection, job.environment)
            else:
                _run(job)
    finally:
        os._exit(0)


def _run(job: Job[Any]) -> None:
    try:
        channel.answer(job.perform())
    except CannotTest as error:
        channel.fail(error)
    except Exception:
        text = traceback.format_exc()
        channel.fail(CannotTest(FULL_DISK) if is_full_disk(text) else RuntimeError(f"in a worker:\n{text}"))


def _fork(connection: Connection, environment: dict[str, str]) -> None:
    with socket.socket(fileno=os.dup(connection.fileno())) as carrier:
        _, (jobs, status, output), _, _ = socket.recv_fds(carrier, 1, 3)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # monitors need no reaping
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which are idle ones of BLAS
        pid = os.fork()
    if pid == 0:
        connection.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.environ.update(environment)
        _monitor(jobs, status)
    for descriptor in (jobs, status, output):
        os.close(descriptor)
    channel.answer(None)

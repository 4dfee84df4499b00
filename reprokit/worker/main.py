"""The worker process. It runs jobs, and on request forks a copy of itself that is just as warm."""

from __future__ import annotations

import os
import signal
import socket
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from reprokit.model.errors import FULL_DISK, CannotTest, is_full_disk
from reprokit.protocol.jobs import CaseJob, Fork, Job
from reprokit.recorder import redirect
from reprokit.recorder.values.bytecode import cache_bytecode_of_packages_only
from reprokit.worker import channel
from reprokit.worker.monitor import monitor


def main() -> NoReturn:
    jobs, status = map(int, sys.argv[1:3])
    redirect.install()
    cache_bytecode_of_packages_only()
    monitor(jobs, status, _serve)


def _serve(jobs: int) -> NoReturn:
    connection = Connection(jobs)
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
        channel.answer(_perform_on_a_case(job) if isinstance(job, CaseJob) else job.perform())
    except CannotTest as error:
        channel.fail(error)
    except Exception:
        text = traceback.format_exc()
        channel.fail(CannotTest(FULL_DISK) if is_full_disk(text) else RuntimeError(f"in a worker:\n{text}"))


def _perform_on_a_case(job: CaseJob[Any]) -> Any:
    from reprokit.recorder.values.exceptions import refuse_setup_problem  # this module starts without torch
    from reprokit.worker.memory import give_back_the_gpu, leave_no_gaps
    from reprokit.worker.taint import is_tainted

    if job.run.runnable.cuda and job.run.alone:
        leave_no_gaps()
    try:
        answer = job.perform()
    except (MemoryError, RuntimeError) as error:  # memory may also run out while results are compared
        refuse_setup_problem(error)
        raise
    if is_tainted() or (job.run.runnable.cuda and not give_back_the_gpu()):
        channel.retire()
    return answer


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
        monitor(jobs, status, _serve)
    for descriptor in (jobs, status, output):
        os.close(descriptor)
    channel.answer(None)

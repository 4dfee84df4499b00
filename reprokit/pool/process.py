"""The supervisor's handle on one worker."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import reprokit
from reprokit.model.errors import Cancelled, OutOfMemory
from reprokit.protocol.environment import NONE_LEFT, OUTSIDE_SIGNALS, OVER_THE_LIMIT
from reprokit.protocol.jobs import Fork, Job, Result, Running

# The worker finds reprokit where the supervisor did, and then forgets that folder and the current one.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop()); import reprokit; "
    "sys.path[:] = filter(None, sys.path[1:]); from reprokit.capture.worker_main import main; main()"
)
_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05


@dataclass
class Died(Exception):
    status: int | None  # as subprocess gives it: negative for a signal
    during: Running | None

    @property
    def killed_from_outside(self) -> bool:
        return self.status is None or -self.status in (signal.SIGKILL, *OUTSIDE_SIGNALS)

    @property
    def cause(self) -> str:
        if self.status is None:
            return "an unknown cause"
        return signal.Signals(-self.status).name if self.status < 0 else f"exit status {self.status}"


@dataclass
class TimedOut(Exception):
    seconds: float
    during: Running


class Worker:
    def __init__(self, launch: Callable[[int, int], subprocess.Popen[bytes] | None]) -> None:
        jobs, far_jobs = socket.socketpair()
        self._status, far_status = socket.socketpair()
        self._connection = Connection(jobs.detach())
        self._talking = threading.RLock()
        self._stopping = threading.Lock()
        self.retiring = self.busy = self.stopped = False
        with far_jobs, far_status:
            self._process = launch(far_jobs.fileno(), far_status.fileno())

    @classmethod
    def spawn(cls, environment: dict[str, str], output: int, python: Path | None = None) -> Worker:
        def launch(jobs: int, status: int) -> subprocess.Popen[bytes]:
            home = Path(reprokit.__file__).parent.parent
            command = [
                str(python or sys.executable),
                "-u",
                "-c",
                _BOOTSTRAP,
                str(jobs),
                str(status),
                str(home),
            ]
            return subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(jobs, status),
            )

        return cls(launch)

    @property
    def monitor_pid(self) -> int | None:
        return self._process.pid if self._process else None

    def fork(self, output: int, environment: dict[str, str]) -> Worker:
        def launch(jobs: int, status: int) -> None:
            with self._talking:
                self.send(Fork(environment))
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as carrier:
                    socket.send_fds(carrier, [b"!"], [jobs, status, output])
                self.result()

        return Worker(launch)

    def call(self, job: Job[Result], **waiting: Any) -> Result:
        with self._talking:
            self.send(job)
            return self.result(**waiting)

    def send(self, message: Any) -> None:
        _log.debug("worker %x gets %s", id(self), type(message).__name__)
        self.busy = True
        with contextlib.suppress(OSError):  # result() tells how it died
            self._connection.send(message)

    def result(
        self,
        timeout: float | None = None,
        on_event: Callable[[Any], None] = lambda event: None,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Wait for the job's answer. The timeout runs only while the worker says that a call does."""
        running: Running | None = None
        deadline = None
        payload: Any
        while True:
            if cancelled():
                self.kill()
                raise Cancelled
            try:
                ready = wait([self._connection, self._status], _POLL_SECONDS)
                if self._status in ready and self._connection not in ready:
                    raise EOFError  # a child that the script forked may still hold the connection open
                tag, payload, self.retiring = self._connection.recv() if ready else (None, None, self.retiring)
            except (EOFError, OSError, ValueError):
                if cancelled():
                    raise Cancelled from None
                raise Died(self._exit_status(), running) from None
            self.busy = tag not in ("result", "raise")
            if tag == "result":
                return payload
            if tag == "raise":
                raise payload
            if isinstance(payload, Running):
                running = payload
                deadline = time.monotonic() + timeout if timeout and payload.phase else None
            if tag == "event":
                on_event(payload)
            if running and timeout and deadline and time.monotonic() > deadline:
                self.stop()
                raise TimedOut(timeout, running)

    def _exit_status(self) -> int | None:
        try:
            status = self._status.recv(32)
            if status == OVER_THE_LIMIT:
                raise OutOfMemory("a test went over --memory-limit. Raise it, or make the target smaller.")
            if status == NONE_LEFT:
                raise OutOfMemory("a test was stopped before the host ran out of memory. Make the target smaller.")
            return int(status)
        except (OSError, ValueError):
            return None
        finally:
            self.stop()

    def ending(self, seconds: float) -> Died | None:
        """For a worker that has become another program: wait this long at most, and tell how it has ended."""
        return Died(self._exit_status(), None) if wait([self._status], seconds) else None

    def first_event(self) -> Any:
        """Return what a job emits before it replaces the worker, or raise the error with which it answers."""
        event = None
        with contextlib.suppress(EOFError, OSError):
            event = self._connection.recv()[1]
            if (answer := self._connection.recv())[0] == "raise":
                raise answer[1]
        return event

    def kill(self) -> None:
        """Have the monitor kill the worker and all that it started."""
        self.retiring = True
        with contextlib.suppress(OSError):
            self._status.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        """Kill it, and wait until all is gone."""
        self.kill()
        with self._stopping:
            with contextlib.suppress(OSError):
                while self._status.recv(32):
                    pass
            self._status.close()
            if self._process:
                self._process.wait()
            self.stopped = True

"""Workers on demand. Torch is imported once, in a fork server that runs no case and is only forked."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Container, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from reprokit.model.errors import Cancelled, CannotTest
from reprokit.pool.process import Died, Worker
from reprokit.pool.scratch import Scratch
from reprokit.protocol.confinement import Confinement, is_available
from reprokit.protocol.environment import MEMORY_LIMIT, PROGRAM, ROLE, WORKER, Env, worker_environment
from reprokit.protocol.jobs import BecomeProgram, Confine, Preload, WarmUp

_JOBS_PER_WORKER = 100  # torch keeps a little of every compilation
_MAX_IDLE = 10
_BACKGROUND = "reprokit-background"
# CUDA is slow to start and does not survive a fork. Where it is hidden, a warm worker can be forked again.
# Numba, which torch's operator database imports, would still call the driver, and crash in it.
_HIDE_GPUS = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_DISABLE_CUDA": "1"}


class Fit(NamedTuple):
    """What must be equal for a worker to be used again."""

    env: Env
    setup: str  # the code that it has run before its cases
    gpus: tuple[str, ...] | None  # None for a worker that sees no GPU; else it sees one of these, or all
    replays: bool = False  # whole calls, whose code may leave anything behind


@dataclass
class Lease:
    worker: Worker
    log: Path
    key: Fit
    warm: bool  # Inductor has run in it, or in what it was forked from
    jobs: int = 0
    reusable: bool = True

    def last_words(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - 2000, 0))
            return log.read().decode(errors="replace").strip()


class _ForkServer:
    def __init__(self, pool: Pool, env: Env) -> None:
        self._pool, self._environment = pool, pool.with_scratch(worker_environment(env) | pool.environment)
        # Elsewhere, system libraries do not survive a fork of a process that has loaded torch.
        self._spawns = (
            os.environ.get("REPROKIT_START_METHOD", "fork" if sys.platform == "linux" else "spawn") == "spawn"
        )
        self._log = pool.scratch / f"fork_server-{id(self)}.log"
        with self._log.open("ab") as log:
            self._cold = pool.adopt(Worker.spawn(self._environment, log.fileno(), pool.python))
        self._has_gpu = in_background(lambda: self._cold.call(Preload()))
        self._warm: Future[Worker] | None = None
        self._starting = threading.Lock()

    @property
    def has_gpu(self) -> bool:
        try:
            return bool(self._has_gpu.result())
        except Died as death:
            tail = self._log.read_text(errors="replace")[-500:]
            raise CannotTest(f"Python died of {death.cause} while importing torch. {tail}".strip()) from None

    def start_warming(self) -> Future[Worker]:
        with self._starting:
            self._warm = self._warm or in_background(self._make_warm)
        return self._warm

    def start_warming_without_a_gpu(self) -> None:
        """With one, no case may ever need the CPU's compiler."""
        self._has_gpu.add_done_callback(lambda has_gpu: has_gpu.exception() or has_gpu.result() or self.start_warming())

    def _make_warm(self) -> Worker:
        _ = self.has_gpu
        if self._spawns:
            return self._cold
        with self._log.open("ab") as log:
            warm = self._pool.adopt(self._cold.fork(log.fileno(), _HIDE_GPUS))
        warm.call(WarmUp("cpu"))
        return warm

    def fork(self, output: int, environment: dict[str, str], warm: bool | None) -> tuple[Worker, bool]:
        """With `warm` None, take the warm parent only if it is ready."""
        _ = self.has_gpu
        if self._spawns:
            pool = self._pool
            worker = pool.adopt(Worker.spawn(self._environment | environment, output, pool.python))
            worker.call(Preload())
            return worker, bool(warm)  # it warms up in its first query, and is then the one to use again
        parent = None
        if warm or (warm is None and self._warm and self._warm.done()):
            with contextlib.suppress(Died):
                parent = self.start_warming().result()
        return self._pool.adopt((parent or self._cold).fork(output, environment)), parent is not None


class Pool:
    """Its workers run `python`, with `environment` added to the user's."""

    def __init__(self, environment: dict[str, str] | None = None, python: Path | None = None) -> None:
        self.environment, self.python = environment or {}, python
        self._scratch = Scratch()
        self.scratch = self._scratch.folder
        self.described = ""  # by collect_env, which takes seconds
        self.closed = False
        self.interrupted = False  # set from a signal handler: whoever waits for a query stops waiting
        self._lock = threading.RLock()
        self._fork_servers: dict[Env, _ForkServer] = {}
        self._workers: list[Worker] = []
        self._idle: list[Lease] = []
        self._serials = itertools.count()
        self._memory_limit: int | None = None
        self._beside: dict[Path, Pool] = {}
        self._turns: Counter[tuple[str, ...]] = Counter()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self.closed = True
        for other in self._beside.values():
            other.close()
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.stop()
        self._scratch.remove()

    def beside(self, python: Path) -> Pool:
        """Return a pool for another Python, which ends with this one."""
        if python not in self._beside:
            self._beside[python] = Pool(self.environment, python)
        return self._beside[python]

    def with_scratch(self, environment: dict[str, str]) -> dict[str, str]:
        return environment | self._scratch.variables(environment)

    def confinement(self, is_a_program: bool = False, has_ranks: bool = False) -> Confinement:
        """A whole program needs shared memory too, for the locks and tensors of its child processes."""
        writable = self._scratch.writable({**os.environ, **self.environment})
        return Confinement((*writable, "/dev/shm") if is_a_program else writable, has_ranks)

    def fork_server(self, env: Env) -> _ForkServer:
        with self._lock:
            if env not in self._fork_servers:
                self._fork_servers[env] = _ForkServer(self, env)
            return self._fork_servers[env]

    def adopt(self, worker: Worker) -> Worker:
        with self._lock:
            self._workers = [known for known in self._workers if not known.stopped] + [worker]
            if self.closed:
                worker.stop()
                raise Cancelled
        return worker

    def fork(self, env: Env, output: int, warm: bool | None, environment: dict[str, str]) -> tuple[Worker, bool]:
        environment = {ROLE: WORKER, MEMORY_LIMIT: str(self._memory_limit or ""), **environment}
        try:
            return self.fork_server(env).fork(output, environment, warm)
        except Died:  # somebody killed the fork server
            with self._lock:
                if self.closed:
                    raise Cancelled from None
                self._fork_servers.pop(env, None)
            return self.fork_server(env).fork(output, environment, warm)

    def start_program(self, job: BecomeProgram, output: int) -> tuple[Worker, int]:
        """Start the user's program under a monitor, and return its process id too."""
        worker = self.adopt(Worker.spawn({**os.environ, ROLE: PROGRAM}, output))
        worker.send(job)
        return worker, worker.first_event()

    def limit_memory(self, limit: int | None) -> None:
        if limit != self._memory_limit:
            self._memory_limit = limit
            self.dismiss_idle()

    def dismiss_idle(self, among: Container[Lease] | None = None) -> None:
        with self._lock:
            idle = [lease for lease in self._idle if among is None or lease in among]
            self._idle = [lease for lease in self._idle if lease not in idle]
        for lease in idle:
            lease.worker.stop()

    @contextlib.contextmanager
    def lease(
        self,
        env: Env,
        setup: str = "",
        *,
        gpus: tuple[str, ...] | None = None,
        inductor: bool = False,
        fresh: bool = False,
        replays: bool = False,
        confinement: Confinement | None = None,
    ) -> Iterator[Lease]:
        """Lend a worker that has run this set-up code or none at all. New ones take the `gpus` in turn.

        One with a `confinement` of its own is new, and is not lent again.
        """
        key = Fit(env, setup, gpus if gpus is not None and self.fork_server(env).has_gpu else None, replays)
        lease = None if fresh or confinement else self._take_idle(key, inductor)
        lease = lease or self._new(key, inductor, confinement)
        os.truncate(lease.log, 0)
        try:
            yield lease
        finally:
            lease.jobs += 1
            lease.warm |= inductor
            done = lease.worker.retiring or lease.worker.busy or not lease.reusable or lease.jobs >= _JOBS_PER_WORKER
            with self._lock:
                self._idle += [] if done else [lease]
                surplus = [lease] if done else [self._idle.pop(0)] if len(self._idle) > _MAX_IDLE else []
            for old in surplus:
                old.worker.kill()  # now, since the next query may need its memory
                in_background(old.worker.stop)

    def _take_idle(self, key: Fit, inductor: bool) -> Lease | None:
        with self._lock:
            fitting = [lease for lease in self._idle if lease.key == key]
            lease = max(fitting, key=lambda lease: lease.warm == inductor, default=None)
            # A fork of the warm fork server beats an idle worker that has yet to warm up.
            if lease is None or (inductor and not lease.warm and key.gpus is None):
                return None
            self._idle.remove(lease)
            return lease

    def _new(self, key: Fit, inductor: bool, own: Confinement | None = None) -> Lease:
        environment = _HIDE_GPUS if key.gpus is None else {}
        with self._lock:
            log = self.scratch / f"worker-{next(self._serials)}.log"
            if key.gpus:
                environment = {"CUDA_VISIBLE_DEVICES": key.gpus[self._turns[key.gpus] % len(key.gpus)]}
                self._turns[key.gpus] += 1
        with log.open("ab") as output:
            wanted = (inductor or None) if key.gpus is None else False
            worker, warm = self.fork(key.env, output.fileno(), wanted, environment)
        with contextlib.suppress(Died):  # its first query says so
            worker.call(Confine(own or self.confinement(), by_kernel=is_available()))
        return Lease(worker, log, key, warm, reusable=own is None)


def in_background(function: Any) -> Future[Any]:
    """In a daemon thread, so that it never holds up the exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_BACKGROUND, daemon=True).start()
    return future


def wait_for_the_background() -> None:
    """Wait for all that `in_background` has started, and for what that starts."""
    while thread := next(
        (each for each in threading.enumerate() if each.name == _BACKGROUND and each.is_alive()), None
    ):
        thread.join()

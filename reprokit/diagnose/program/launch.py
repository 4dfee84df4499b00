"""Start the user's program so that its Python processes report to an inbox, and watch how it ends."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import pickle
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

from reprokit.diagnose.program.ranks import Rank, RankWatch
from reprokit.diagnose.program.unobserved import UnobservedWatch
from reprokit.model.paths import INBOX, WRITABLE, belongs_to_a_tool
from reprokit.pool.client import Client
from reprokit.pool.process import Died, Worker
from reprokit.pool.signals import Relay
from reprokit.protocol.confinement import Confinement
from reprokit.protocol.environment import PACKAGE_FOLDER, apart_from_the_job, installed_path, plain_environment
from reprokit.protocol.inbox import CLOSED, PLAN, Plan, Script
from reprokit.protocol.jobs import BecomeProgram, CaptureSetup, DescribeTables
from reprokit.read.target import OWN_PYTHON, Target
from reprokit.render.repro import NO_GRAPH_CACHES
from reprokit.report.progress import Progress

_BOOT = os.path.join(PACKAGE_FOLDER, "capture", "script", "boot")
_LAUNCHERS = ("python", "python3", f"python3.{sys.version_info.minor}", "pytest", "torchrun", "accelerate", "deepspeed")
# A shell script may set PYTHONPATH anew. This puts the boot folder back, and runs the next program of its name.
_SHIM = """#!/bin/sh
case ":$PYTHONPATH:" in *:{boot}:*) ;; *) export PYTHONPATH={boot}"${{PYTHONPATH:+:$PYTHONPATH}}" ;; esac
while case "$PATH" in *{shims}:*) ;; *) false ;; esac; do PATH=${{PATH%%{shims}:*}}${{PATH#*{shims}:}}; done
exec {name} "$@"
"""
_RUNNER = "import sys; sys.path[:] = filter(None, sys.path); from reprokit.capture.script.runner import main; main()"
_MOST_LISTED_FILES = 20_000
_SECONDS_TO_CLEAN_UP = 120  # where reprokit itself asks for the end


def plan_for(client: Client, target: Target) -> Plan:
    options, environment = client.options, plain_environment() | client.pool.environment
    torch = None if client.pool.python else importlib.util.find_spec("torch")
    is_file = not (target.command or target.live or target.is_over)
    script = Script(target.path, target.name, target.arguments, target.module, target.factory, target.is_generated)
    return Plan(
        CaptureSetup(options, client.store, target.cwd, target.repro),
        os.path.dirname(torch.origin) if torch and torch.origin else None,
        tuple(environment.get("PYTHONPATH", "").split(os.pathsep)),
        {**os.environ, **client.pool.environment},
        script if is_file else None,
        last_call=options.max_calls and options.max_calls - 1,
    )


class Launch:
    """One run of the program, in processes of its own. Without `progress`, its output is not shown."""

    def __init__(
        self,
        client: Client,
        target: Target,
        plan: Plan,
        progress: Progress | None = None,
        confinement: Confinement | None = None,
    ) -> None:
        self.client, self.target, self.plan, self.confinement = client, target, plan, confinement
        self.inbox = target.inbox or Path(tempfile.mkdtemp(prefix="inbox-", dir=client.pool.scratch))
        self.pid = os.getpid()
        self.ending: Died | None = None
        self.was_stopped = False
        self.seconds = 0.0  # that it ran
        self._start = time.monotonic()
        self.last_lines: deque[str] = deque(maxlen=40)
        self._progress = progress or Progress()
        self._rank_watch = RankWatch(self.inbox)
        self._unobserved = UnobservedWatch(self.inbox)
        self._worker: Worker | None = None
        self._pump: threading.Thread | None = None
        self._relay: Relay | None = None

    def __enter__(self) -> Launch:
        (self.inbox / PLAN).write_bytes(pickle.dumps(self.plan))
        reading, output = os.pipe()
        self._pump = threading.Thread(target=self._pass_on_output, args=(reading,), daemon=True)
        self._pump.start()
        try:
            self._worker, self.pid = self.client.pool.start_program(self._job(), output)
        finally:
            os.close(output)
        self._relay = Relay(self._worker, self.pid)
        self._rank_watch.start()
        self._unobserved.start(self._worker.monitor_pid or self.pid)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if not (self.confinement or self.has_ended()):
                self._let_it_end(is_interrupted=error is KeyboardInterrupt)
        finally:
            self.stop()
            self._rank_watch.close()
            self._unobserved.close()
            if self._relay:
                self._relay.close()

    def _let_it_end(self, is_interrupted: bool) -> None:
        assert self._relay
        self.stop_recording()
        is_users_wish = is_interrupted or self._relay.was_asked_to_end
        if not self._relay.was_asked_to_end:  # as under the Python API, where no handler has passed the signal on
            self._relay.send(signal.SIGINT if is_interrupted else signal.SIGTERM, to_group=True)
        deadline = math.inf if is_users_wish else time.monotonic() + _SECONDS_TO_CLEAN_UP
        if not self.has_ended(1):
            with contextlib.suppress(OSError):  # the terminal may be gone
                self._progress.step(f"waiting for {self.target.name} to end; Ctrl-C ends it at once")
        while not self.has_ended(0.1) and time.monotonic() < deadline:
            pass

    @property
    def was_killed(self) -> bool:
        """Tell whether a second Ctrl-C has ended it."""
        return bool(self._relay and self._relay.was_killed)

    def stop_recording(self) -> None:
        """Let the program go on at its own speed, since nothing more will be tested."""
        with contextlib.suppress(OSError):
            (self.inbox / CLOSED).touch()

    def _job(self) -> BecomeProgram:
        environment = {**os.environ, **self.client.pool.environment, INBOX: str(self.inbox)}
        environment.update(NO_GRAPH_CACHES if self.plan.without_graph_caches else ())
        if self.confinement:
            environment = self.client.pool.with_scratch(apart_from_the_job(environment))
            environment[WRITABLE] = os.pathsep.join(self.confinement.writable)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, environment.get("PYTHONPATH")]))
        if self.target.command:
            environment["PATH"] = os.pathsep.join([self._make_shims(), environment.get("PATH", os.defpath)])
        python = str(self.client.pool.python or sys.executable)
        words = self.target.command or (OWN_PYTHON, "-u", "-c", _RUNNER)
        return BecomeProgram(
            tuple(python if word == OWN_PYTHON else word for word in words),
            self.target.cwd,
            environment,
            self.confinement,
        )

    def _make_shims(self) -> str:
        (folder := self.inbox / "bin").mkdir()
        for name in filter(shutil.which, _LAUNCHERS):
            (folder / name).write_text(_SHIM.format(boot=shlex.quote(_BOOT), shims=shlex.quote(str(folder)), name=name))
            (folder / name).chmod(0o755)
        return str(folder)

    def _pass_on_output(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as lines:
            while line := lines.readline(2**16):
                self.last_lines.append(line)
                with contextlib.suppress(OSError):  # the program must not notice a closed terminal
                    self._progress.target_output(line)

    def has_ended(self, seconds: float = 0) -> bool:
        if self._worker and not self.ending and (ending := self._worker.ending(seconds)):
            self.ending, self.seconds = ending, time.monotonic() - self._start
            assert self._pump
            self._pump.join(1)
        return self.ending is not None

    def stop(self) -> None:
        """Kill the program, if it has not ended."""
        if self._worker and not self.ending:
            self.was_stopped = True
            self._worker.stop()
            self.ending = Died(0, None)

    def ranks(self) -> dict[int, Rank]:
        return self._rank_watch.ranks()

    def problems(self) -> list[str]:
        """Say which processes were not observed, and why."""
        why = "A Python is not seen with -I, -E or -S, or if PYTHONPATH is replaced: add to that variable instead."
        return self.noted("problem") + [
            f"`{command}` uses torch, and was not observed. {why}" for command in self._unobserved.commands
        ]

    def noted(self, what: str) -> list[str]:
        """Return the entries of one sort that the program's processes have written down."""
        entries = (entry for log in self.inbox.glob("files-*") for entry in log.read_bytes().split(b"\0"))
        return [text for entry in entries for sort, _, text in [os.fsdecode(entry).partition(" ")] if sort == what]

    def is_disposable(self) -> bool:
        """Tell whether the program is a script that has written no file so far, and so may be ended early.

        Its folder is searched too, for what other languages write.
        """
        if self.confinement:
            return True
        if self.target.command or any(os.path.lexists(path) for path in self.noted("changed")):
            return False
        return not _has_newer_file(self.target.cwd, (self.inbox / PLAN).stat().st_mtime, self.client.pool.scratch)


class InProcessLaunch(Launch):
    """A live model's call, which is made at once, or the calls of a test that has just run."""

    def __enter__(self) -> InProcessLaunch:
        live = self.target.live
        status = live.run(self.plan, self.inbox, installed_path(), self.client.job(DescribeTables())) if live else 0
        self.ending = Died(status, None)
        return self


def _has_newer_file(folder: Path, since: float, scratch: Path) -> bool:
    """The file that reprokit's own output goes to does not count."""
    own, listed = set(), 0
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            own.add(os.fstat(descriptor)[1:3])
    for parent, folders, files in os.walk(folder):
        skipped = (name for name in folders if name.startswith(".") or name in (scratch.name, "site-packages"))
        folders[:] = sorted(name for name in {*folders} - {*skipped} if not belongs_to_a_tool(f"{parent}/{name}"))
        for name in files:
            with contextlib.suppress(OSError):
                if (stat := os.lstat(os.path.join(parent, name))).st_mtime > since and stat[1:3] not in own:
                    return True
        if (listed := listed + len(files)) > _MOST_LISTED_FILES:
            break
    return False

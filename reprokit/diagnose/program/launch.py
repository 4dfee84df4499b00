"""Start the user's program so that its Python processes report to an inbox, and watch how it ends."""

from __future__ import annotations

import contextlib
import importlib.util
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
from collections.abc import Callable
from pathlib import Path

from reprokit.diagnose.program.ranks import Rank, RankWatch
from reprokit.model.paths import INBOX, belongs_to_a_tool
from reprokit.pool.client import Client
from reprokit.pool.process import Died, Worker
from reprokit.protocol.environment import PACKAGE_FOLDER, case_env, plain_environment
from reprokit.protocol.inbox import PLAN, Plan, Script
from reprokit.protocol.jobs import BecomeProgram, CaptureSetup
from reprokit.read.target import OWN_PYTHON, Target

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
_SECONDS_TO_CLEAN_UP = 5


def plan_for(client: Client, target: Target) -> Plan:
    options, environment = client.options, _users_environment(client)
    torch = None if client.pool.python else importlib.util.find_spec("torch")
    is_file = not (target.command or target.live or target.is_over)
    script = Script(target.path, target.name, target.arguments, target.module, target.factory, target.is_generated)
    return Plan(
        CaptureSetup(options, client.store, target.cwd, target.repro),
        os.path.dirname(torch.origin) if torch and torch.origin else None,
        tuple(environment.get("PYTHONPATH", "").split(os.pathsep)),
        environment.get("CUDA_VISIBLE_DEVICES"),
        script if is_file else None,
        last_call=options.max_calls and options.max_calls - 1,
    )


def _users_environment(client: Client) -> dict[str, str]:
    own = {name: os.environ[name] for name in ["TORCHDYNAMO_SUPPRESS_ERRORS"] if name in os.environ}
    return {**plain_environment(case_env()), **own, **client.pool.environment}


class Launch:
    """One run of the program, in processes of its own."""

    def __init__(self, client: Client, target: Target, plan: Plan, show_output: Callable[[str], None]) -> None:
        self.client, self.target, self.plan = client, target, plan
        self.inbox = target.inbox or Path(tempfile.mkdtemp(prefix="inbox-", dir=client.pool.scratch))
        self.pid = os.getpid()
        self.ending: Died | None = None
        self.was_stopped = False
        self.seconds = 0.0  # that it ran
        self._start = time.monotonic()
        self.last_lines: deque[str] = deque(maxlen=40)
        self._show_output = show_output
        self._rank_watch = RankWatch(self.inbox)
        self._worker: Worker | None = None
        self._pump: threading.Thread | None = None
        self._files_before: dict[str, tuple[int, int]] = {}

    def __enter__(self) -> Launch:
        (self.inbox / PLAN).write_bytes(pickle.dumps(self.plan))
        self._files_before = _listing(self.target.cwd, self.client.pool.scratch)
        reading, output = os.pipe()
        self._pump = threading.Thread(target=self._pass_on_output, args=(reading,), daemon=True)
        self._pump.start()
        try:
            self._worker, self.pid = self.client.pool.start_program(self._job(), output)
        finally:
            os.close(output)
        self._rank_watch.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.stop(signal.SIGINT if error is KeyboardInterrupt else signal.SIGTERM)
        self._rank_watch.close()

    def _job(self) -> BecomeProgram:
        environment = {**_users_environment(self.client), INBOX: str(self.inbox)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, environment.get("PYTHONPATH")]))
        if self.target.command:
            environment["PATH"] = os.pathsep.join([self._make_shims(), environment.get("PATH", os.defpath)])
        python = str(self.client.pool.python or sys.executable)
        words = self.target.command or (OWN_PYTHON, "-u", "-c", _RUNNER)
        return BecomeProgram(
            tuple(python if word == OWN_PYTHON else word for word in words), self.target.cwd, environment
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
                    self._show_output(line)

    def has_ended(self, seconds: float = 0) -> bool:
        if self._worker and not self.ending and (ending := self._worker.ending(seconds)):
            self.ending, self.seconds = ending, time.monotonic() - self._start
            assert self._pump
            self._pump.join(1)
        return self.ending is not None

    def stop(self, request: signal.Signals | None = None) -> None:
        """End the program, if it has not. With a `request`, it gets that signal and a moment to clean up."""
        if self._worker and not self.ending:
            self.was_stopped = True
            if request and self.pid:
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, request)
                    self._worker.ending(_SECONDS_TO_CLEAN_UP)
            self._worker.stop()
            self.ending = Died(0, None)

    def ranks(self) -> dict[int, Rank]:
        return self._rank_watch.ranks()

    def noted(self, what: str) -> list[str]:
        """Return the entries of one sort that the program's processes have written down."""
        entries = (entry for log in self.inbox.glob("files-*") for entry in log.read_bytes().split(b"\0"))
        return [text for entry in entries for sort, _, text in [os.fsdecode(entry).partition(" ")] if sort == what]

    def changed_file(self) -> str | None:
        """Name a file that the program has changed. Its folder is listed too, for what other languages write."""
        before, after = self._files_before, _listing(self.target.cwd, self.client.pool.scratch)
        listed = (path for path in {*before, *after} if before.get(path) != after.get(path))
        noted = (
            path for path in self.noted("changed") if os.path.lexists(path) or not _is_temporary(path, self.target)
        )
        path = next(noted, None) or min(listed, default=None)
        return path and os.path.relpath(path, self.target.cwd)


class InProcessLaunch(Launch):
    """A live model's call, which is made at once, or the calls of a test that has just run."""

    def __enter__(self) -> InProcessLaunch:
        live = self.target.live
        self.ending = Died(live.run(self.plan, self.inbox, self.client.installed_path) if live else 0, None)
        return self

    def changed_file(self) -> None:
        return None


def _is_temporary(path: str, target: Target) -> bool:
    return Path(path).is_relative_to(tempfile.gettempdir()) and not Path(path).is_relative_to(target.cwd)


def _listing(folder: Path, scratch: Path) -> dict[str, tuple[int, int]]:
    """Return the size and time of the files in a folder, without the one that reprokit's own output goes to."""
    found: dict[str, tuple[int, int]] = {}
    own = set()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            own.add(os.fstat(descriptor)[1:3])
    for parent, folders, files in os.walk(folder):
        skipped = (name for name in folders if name.startswith(".") or name in (scratch.name, "site-packages"))
        folders[:] = sorted(name for name in {*folders} - {*skipped} if not belongs_to_a_tool(f"{parent}/{name}"))
        for path in (os.path.join(parent, name) for name in files):
            with contextlib.suppress(OSError):
                if (stat := os.lstat(path))[1:3] not in own:
                    found[path] = (stat.st_size, stat.st_mtime_ns)
        if len(found) > _MOST_LISTED_FILES:
            break
    return found

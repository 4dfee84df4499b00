"""Run a finished repro the way a stranger would: plain `python`, in an empty folder."""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from reprokit.execution import channel
from reprokit.execution.environment import case_env, plain_environment
from reprokit.execution.jobs import Running
from reprokit.execution.lab import Lab
from reprokit.execution.process import Died, TimedOut
from reprokit.outcome import Divergence


@dataclass(frozen=True)
class PlainRun:
    status: int | None  # None if it did not end in time
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:200]

    def shows(self, failure: Divergence) -> bool:
        if failure.kind == "crash" and self.status:
            ended = Divergence(failure.stage, "crash", "", exception=Died(self.status, None).cause)
            return ended.signature == failure.signature and (self.status < 0 or "Traceback" not in self.output)
        held_the_gil = failure.kind == "timeout" and "Timeout (" in self.output
        return self.status == 1 and (f"REPRODUCED: {failure.label}" in self.output or held_the_gil)


def run_alone(lab: Lab, files: list[Path], timeout: float) -> PlainRun:
    """Started from a worker, whose monitor ends it even if the supervisor is killed."""
    return _in_empty_folder(lab, files, timeout, "_start_python", plain_environment())


def run_in_worker(lab: Lab, files: list[Path], timeout: float, environment: dict[str, str]) -> PlainRun:
    """Saves the imports. That is enough for checking a script's logic, but proves nothing about the bug."""
    return _in_empty_folder(lab, files, timeout, "_run_as_main", environment)


def _in_empty_folder(lab: Lab, files: list[Path], timeout: float, job: str, environment: dict[str, str]) -> PlainRun:
    with (
        tempfile.TemporaryDirectory(dir=lab.pool.scratch) as folder,
        lab.pool.lease(case_env(), gpu=True, fresh=True) as lease,
    ):
        lease.reusable = False
        script, *_ = (Path(shutil.copy(file, folder)) for file in files)
        try:
            status = lease.worker.call(
                f"{__name__}:{job}", (script, environment), timeout=timeout, cancelled=lab.cancelled
            )
        except (Died, TimedOut) as death:
            status = death.status if isinstance(death, Died) else None
        return PlainRun(status, lease.log.read_text(errors="replace"))


def _start_python(job: tuple[Path, dict[str, str]]) -> int:
    script, environment = job
    channel.emit(Running(0, "forward"))
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # the GPU that the queries had
        environment["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    return subprocess.call([sys.executable, script.name], cwd=script.parent, env=environment)


def _run_as_main(job: tuple[Path, dict[str, str]]) -> int:
    script, environment = job
    channel.emit(Running(0, "forward"))
    os.chdir(script.parent)
    os.environ.update(environment)
    sys.argv = [script.name, "--once"]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except (Exception, SystemExit) as error:
        print(f"{type(error).__name__}: {error}")
        return int(getattr(error, "code", 1) not in (0, None))
    return 0

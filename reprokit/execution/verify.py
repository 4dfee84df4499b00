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

    def shows(self, failure: Divergence) -> bool:
        if failure.kind == "crash" and self.status:
            ended = Divergence(failure.stage, "crash", "", exception=Died(self.status, None).cause)
            return ended.signature == failure.signature and (self.status < 0 or "Traceback" not in self.output)
        held_the_gil = failure.kind == "timeout" and "Timeout (" in self.output
        return self.status == 1 and (f"REPRODUCED: {failure.label}" in self.output or held_the_gil)


def run_alone(lab: Lab, files: list[Path], timeout: float, *, compiler_off: bool = False) -> PlainRun:
    """Started from a worker, whose monitor ends it even if the supervisor is killed.

    The run with the compiler off only checks the script's logic, so the worker itself does it and saves the imports.
    """
    with tempfile.TemporaryDirectory(dir=lab.pool.scratch) as folder:
        for file in files:
            shutil.copy(file, folder)
        with lab.pool.lease(case_env(), fresh=True) as lease:
            lease.reusable = False
            job = f"{__name__}:{'_run_without_compiler' if compiler_off else '_run'}"
            try:
                script = Path(folder, files[0].name)
                return lease.worker.call(job, (script, plain_environment()), timeout=timeout, cancelled=lab.stop.is_set)
            except (Died, TimedOut):
                return PlainRun(None, "")


def _run(job: tuple[Path, dict[str, str]]) -> PlainRun:
    script, environment = job
    channel.emit(Running(0, "forward"))
    with tempfile.TemporaryFile(dir=os.environ["TMPDIR"]) as output:  # not a pipe, which its children could hold open
        command = [sys.executable, script.name]
        status = subprocess.call(command, cwd=script.parent, env=environment, stdout=output, stderr=output)
        output.seek(0)
        return PlainRun(status, output.read().decode(errors="replace"))


def _run_without_compiler(job: tuple[Path, dict[str, str]]) -> PlainRun:
    script, _ = job
    channel.emit(Running(0, "forward"))
    os.chdir(script.parent)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    sys.argv = [script.name, "--once"]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        return PlainRun(int(bool(ending.code)), str(ending.code))
    except Exception as error:
        return PlainRun(1, f"{type(error).__name__}: {error}")
    return PlainRun(0, "")

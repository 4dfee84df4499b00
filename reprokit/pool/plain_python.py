"""Run a finished repro the way a stranger would: plain `python`, in an empty folder."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from reprokit.model.outcome import Divergence, Kind, same_failure
from reprokit.pool.client import Client
from reprokit.pool.process import Died, TimedOut
from reprokit.protocol.environment import case_env, plain_environment
from reprokit.protocol.jobs import Job, RunAsMain, RunProcess


@dataclass(frozen=True)
class PlainRun:
    status: int | None  # None if it did not end in time
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:200]

    def shows(self, failure: Divergence) -> bool:
        if failure.kind == Kind.CRASH and self.status:
            ended = Divergence(failure.stage, Kind.CRASH, "", exception=Died(self.status, None).cause)
            return same_failure(ended, failure) and (self.status < 0 or "Traceback" not in self.output)
        held_the_gil = failure.kind == Kind.TIMEOUT and "Timeout (" in self.output
        return self.status == 1 and (f"REPRODUCED: {failure.label}" in self.output or held_the_gil)


def run_alone(client: Client, files: list[Path], timeout: float, has_ranks: bool = False) -> PlainRun:
    """Started from a worker, whose monitor ends it even if the supervisor is killed."""
    return _in_empty_folder(
        client,
        files,
        timeout,
        has_ranks,
        lambda script: RunProcess(
            (str(client.pool.python or sys.executable), script.name),
            script.parent,
            client.pool.with_scratch(plain_environment()),
        ),
    )


def run_in_worker(
    client: Client, files: list[Path], timeout: float, environment: dict[str, str], has_ranks: bool
) -> PlainRun:
    """Saves the imports. That is enough for checking a script's logic, but proves nothing about the bug."""
    return _in_empty_folder(client, files, timeout, has_ranks, lambda script: RunAsMain(script, environment))


def _in_empty_folder(
    client: Client, files: list[Path], timeout: float, has_ranks: bool, job: Callable[[Path], Job[int]]
) -> PlainRun:
    confinement = client.pool.confinement(is_a_program=True, has_ranks=has_ranks)
    with (
        tempfile.TemporaryDirectory(dir=client.pool.scratch) as folder,
        client.pool.lease(case_env(), gpus=client.visible_gpus, confinement=confinement) as lease,
    ):
        script, *_ = (Path(shutil.copy(file, folder)) for file in files)
        status: int | None
        try:
            status = lease.worker.call(job(script), timeout=timeout, cancelled=client.cancelled)
        except (Died, TimedOut) as death:
            status = death.status if isinstance(death, Died) else None
        return PlainRun(status, lease.log.read_text(errors="replace"))

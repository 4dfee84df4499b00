"""Jobs that act on a whole process. Importing this needs no torch."""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys

from reprokit.model.errors import CannotTest
from reprokit.protocol.jobs import BecomeProgram, Confine, RunAsMain, Running, RunProcess
from reprokit.recorder import private_copies
from reprokit.worker import channel


@Confine.handler
def confine(job: Confine) -> None:
    if job.by_kernel:
        job.confinement.apply()
    private_copies.install(job.confinement.writable)
    private_copies.divert_torch_save()
    private_copies.hide_from_dynamo()


@RunProcess.handler
def run_process(job: RunProcess) -> int:
    environment = job.environment
    if environment is not None and "CUDA_VISIBLE_DEVICES" in os.environ:  # the GPU that this worker was given
        environment = {**environment, "CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]}
    channel.emit(Running(0, "forward"))
    try:
        return subprocess.call(job.command, cwd=job.cwd, env=environment, shell=isinstance(job.command, str))
    except OSError as error:
        print(error)
        return 127


@RunAsMain.handler
def run_as_main(job: RunAsMain) -> int:
    channel.emit(Running(0, "forward"))
    os.chdir(job.script.parent)
    os.environ.update(job.environment)
    sys.argv = [job.script.name, "--once"]
    try:
        runpy.run_path(str(job.script), run_name="__main__")
    except (Exception, SystemExit) as error:
        print(f"{type(error).__name__}: {error}")
        return int(getattr(error, "code", 1) not in (0, None))
    return 0


@BecomeProgram.handler
def become_program(job: BecomeProgram) -> None:
    channel.emit(os.getpid())
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and a child would go on ignoring
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(job.cwd)
        if job.confinement:
            job.confinement.apply()
        os.execvpe(job.command[0], job.command, job.environment)
    except OSError as error:
        raise CannotTest(f"{job.command[0]} cannot be started: {error.strerror}.") from None

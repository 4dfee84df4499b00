"""`--level kernel`: write the generated kernel at fault as a script of its own, once that is seen to fail."""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path

from reprokit.minify.output import Output
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import EAGER, NUMERIC_KINDS
from reprokit.pool.client import FIRST_TIMEOUT, Client
from reprokit.pool.plain_python import run_alone
from reprokit.protocol.jobs import ExtractKernel
from reprokit.protocol.store import write_atomically
from reprokit.render import repro as render
from reprokit.report.report import Report

_NAME = "kernel.py"


def write_kernel(client: Client, output: Output, report: Report, force: bool) -> None:
    """Write it under a name that is free. A kernel.py may be the user's, so --force replaces only one of these."""
    assert report.reduction
    try:
        text = _verified_text(client, report)
    except CannotTest as error:
        report.notes.append(f"{_NAME} was not written: {error}")
        return
    for number in itertools.count(1):
        path = output.folder / (_NAME if number == 1 else f"kernel_{number}.py")
        is_earlier = path.is_file() and path.read_bytes().startswith(text.partition("\n")[0].encode())
        if not os.path.lexists(path) or (force and is_earlier):
            write_atomically(path, text.encode())
            report.reduction.kernel = path
            return


def _verified_text(client: Client, report: Report) -> str:
    assert report.table and report.table.case and report.verdict
    case, failure = report.table.case, report.verdict
    if failure.kind not in NUMERIC_KINDS or not render.uses_inductor(case, failure.stage):
        raise CannotTest(f"it is for wrong numbers from Inductor, and the verdict is {failure.label}")
    if report.blame and not report.blame.is_in_a_kernel:
        raise CannotTest(f"the kernels compute what they are given, and {report.blame} is at fault")
    job = ExtractKernel(client.stage_run(case, failure.stage, report.table.outcome(EAGER)), failure)
    if not (text := client.case_job(case, job, inductor=True)):
        raise CannotTest("no generated kernel differs from its own ops")
    with tempfile.TemporaryDirectory(dir=client.pool.scratch) as folder:
        (script := Path(folder, _NAME)).write_text(text, encoding="utf-8")
        if not (run := run_alone(client, [script], FIRST_TIMEOUT)).shows(failure):
            raise CannotTest(f"alone, the kernel does not show the failure (status {run.status}: {run.last_line})")
    return text

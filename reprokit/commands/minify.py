"""`reprokit minify` and `reprokit render`: from a target to a verified repro."""

from __future__ import annotations

import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

from reprokit.commands.bisect.history import reporting
from reprokit.commands.bisect.pass_search import PassSearch
from reprokit.commands.bisect.result import BisectReport
from reprokit.commands.check import client_for, report_of
from reprokit.commands.workaround.background import BackgroundSearch
from reprokit.diagnose.driver import HUNTING_PATIENCE, diagnose
from reprokit.minify import state
from reprokit.minify.documents import write_documents
from reprokit.minify.explain import Explanation
from reprokit.minify.minification import Minification, Request
from reprokit.minify.output import (
    DEFAULT_NAME,
    Output,
    check_output,
    has_unfinished_run,
    open_output,
    open_output_after_run,
)
from reprokit.minify.private_values import origins_in, withhold
from reprokit.minify.verify import ReproWriter, attempts_for, has_recorded_values, privacy_notes
from reprokit.model.blame import CACHE
from reprokit.model.classification import Diagnosis
from reprokit.model.errors import Cancelled, CannotTest
from reprokit.model.options import Options
from reprokit.model.outcome import EAGER, OTHER_NUMBERS, Divergence, Kind, Probe, is_compiling
from reprokit.pool.client import Client
from reprokit.pool.pool import Pool
from reprokit.protocol.store import Store
from reprokit.read.target import Target
from reprokit.report.progress import Progress
from reprokit.report.report import Reduction, Report

SECONDS_FOR_A_VERDICT = 60  # beyond the time limit
_SHAPES_AND_DTYPES = "[(out.shape, out.dtype) for out in tree_leaves(outputs) if torch.is_tensor(out)]"


def minify(pool: Pool, target: Target, options: Options, request: Request, progress: Progress) -> Report:
    start = time.monotonic()
    if request.resume and has_unfinished_run(request.folder):
        return _resume(pool, target, options, request, progress)
    replaceable = check_output(request.folder, request.resume, request.force)
    wanted = Path(request.folder or DEFAULT_NAME).absolute()
    if "repro.py" in replaceable and target.path.resolve() == (wanted / "repro.py").resolve():
        raise CannotTest(f"{target.name} would be overwritten by its own repro. Choose another folder with -o.")
    # The folder is not held while the target runs, which may want to make it or to write in it.
    with tempfile.TemporaryDirectory(dir=pool.scratch) as recordings:
        client = client_for(pool, target, options, Path(recordings))
        diagnosis = _diagnose_in_time(client, target, request, progress)
        if diagnosis.table.verdict and not request.is_wanted(diagnosis.table.verdict):
            return report_of(client, diagnosis)
        if diagnosis.table.verdict or not request.reduce:
            diagnosis.table = withhold(client, diagnosis.table)
        in_use = {*target.files, *diagnosis.opened}
        with open_output_after_run(request.folder, request.force, replaceable, in_use) as output:
            if output.folder.parent == wanted:
                diagnosis.notes.append(f"files of the target's are in the way, so the output is in {output.folder}")
            if case := diagnosis.table.case:
                client.store.copy_to(Store(output.state / "data"), case.data_keys())
            if diagnosis.table.verdict and case:
                identity = state.identity(target.fingerprint, options, client.machine.torch)
                state.save_start(output.state, identity, diagnosis)
            return minify_diagnosis(client, output, diagnosis, request, progress, start)


def _resume(pool: Pool, target: Target, options: Options, request: Request, progress: Progress) -> Report:
    with (
        open_output(request.folder, resume=True, force=request.force) as output,
        tempfile.TemporaryDirectory(dir=pool.scratch) as folder,
    ):
        client = client_for(pool, target, options, Path(folder))
        client.store.include(Store(output.state / "data"))
        identity = state.identity(target.fingerprint, options, client.machine.torch)
        diagnosis = state.load_start(output.state, identity, client)
        return minify_diagnosis(client, output, diagnosis, request, progress)


def minify_diagnosis(
    client: Client,
    output: Output,
    diagnosis: Diagnosis,
    request: Request,
    progress: Progress,
    start: float | None = None,
) -> Report:
    client.options = replace(client.options, fail_on_warning=True)  # a warning is reduced like any finding
    report, start = report_of(client, diagnosis), start or time.monotonic()
    if report.verdict and diagnosis.table.case:
        minification = Minification(client, output, request, progress, report, start)
        workaround = BackgroundSearch(client, diagnosis)
        if request.workaround or request.bisect:
            minification.on_smallest = workaround.start
        with workaround:
            minification.run(diagnosis.size or diagnosis.table.case.measure())
            if not (report.error or report.interrupted):
                workaround.add_to(report, progress, minification.deadline)
        if request.bisect and not (client.options.reduce_for or report.error or report.interrupted):
            _blame_a_pass(client, report, progress)
    elif report.blame and report.blame.level == CACHE:
        report.error = "the failure needs an entry that an earlier run left in your cache, so no repro could be made."
    elif report.verdict:
        report.error = (
            "the failure shows only in the whole script, so no repro could be made. Report the script itself."
        )
    elif not (report.compared or report.error):
        report.error = "there is no CUDA device, so nothing can be compared. Use --device cpu, or a machine with a GPU."
    elif not request.reduce and not report.error:
        _render_healthy(client, output, report)
    report.seconds = time.monotonic() - start
    if report.reduction:
        write_documents(output, report, request.with_test)
    if not (report.reduction and request.reduce) or (report.reduction.complete and not report.interrupted):
        output.drop_replaced_files()
        output.discard_state()
    return report


def _blame_a_pass(client: Client, report: Report, progress: Progress) -> None:
    assert report.table and report.reduction
    found = BisectReport()
    if rate := report.reduction.rate:
        client = replace(client, options=replace(client.options, repeat=attempts_for(rate)))
    with reporting(found):  # the repro is verified, whatever happens here
        PassSearch(client, report.table, found, progress).run()
    report.culprit = found.culprit
    report.notes += [f"no pass was blamed: {found.error}"] if found.error else found.notes
    if len(found.range) > 1:
        report.notes.append(f"the step at fault is one of: {', '.join(found.range)}")


def _diagnose_in_time(client: Client, target: Target, request: Request, progress: Progress) -> Diagnosis:
    """Until there is a verdict there is nothing to write, so the time limit leaves this step a minute more."""
    timer = threading.Timer((request.time_limit or 0) + SECONDS_FOR_A_VERDICT, client.stop.set)
    timer.daemon = True
    if request.time_limit is not None and request.limits_the_check:
        timer.start()
    try:
        return diagnose(
            client, target, progress, every_stage=not request.reduce, patience=HUNTING_PATIENCE if request.reduce else 0
        )
    except Cancelled:
        raise CannotTest("the time limit passed before any divergence was found. Raise --time-limit.") from None
    finally:
        timer.cancel()


def _render_healthy(client: Client, output: Output, report: Report) -> None:
    """With no failure to show, the script compares the values of the last stage with eager's."""
    assert report.table
    case = report.table.case
    stage = [outcome.stage for outcome in report.table.outcomes if outcome.status != "skipped"][-1]
    if case is None or not is_compiling(stage):
        raise CannotTest("nothing diverges, and there is no compiled graph to write out. Leave out --fake and --stage.")
    case = replace(case, calls=case.calls[:1])
    narrow = case.settings.autocast or any(tensor.dtype in ("float16", "bfloat16") for _, tensor in case.all_tensors())
    usual = 5e-2 if narrow else 1e-3
    rtol, atol = (usual if given is None else given for given in (client.options.rtol, client.options.atol))
    message = "no divergence was seen when this was written"
    nothing = Divergence(stage, Kind.VALUES, message, probe=Probe("outputs", (rtol, atol)))
    nothing = replace(nothing, aligned_rng=report.table.outcome(EAGER).uses_rng)
    if report.table.outcome(stage).message == OTHER_NUMBERS:
        nothing = Divergence(stage, Kind.METADATA, message, probe=Probe(_SHAPES_AND_DTYPES))
        report.notes.append(f"{stage} cannot draw eager's random numbers here, so the script compares no values")
    ReproWriter(client, output, lambda case: 0, False).write(case, nothing, Explanation(), None)
    size = case.measure()
    report.reduction = Reduction(
        size, size, 0, 0, output.repro, output.repro.read_text(), has_recorded_values=has_recorded_values(case)
    )
    report.reduction.private_values = origins_in(case)
    report.notes += privacy_notes(output, report.reduction)

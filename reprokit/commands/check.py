"""`reprokit check`: classify a target."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from reprokit.commands import cost_baseline
from reprokit.diagnose import dump
from reprokit.diagnose.driver import CHECKING_PATIENCE, diagnose
from reprokit.diagnose.error_growth import errors_along_graph
from reprokit.diagnose.forward_or_backward import find_graph_at_fault
from reprokit.diagnose.rounding import explain_rounding
from reprokit.model.blame import CACHE
from reprokit.model.classification import Diagnosis
from reprokit.model.error_table import ErrorTable
from reprokit.model.errors import CannotTest
from reprokit.model.options import OWN_PREDICATE, Options
from reprokit.model.outcome import COST, NAN, NUMERIC_KINDS, PREDICATE, Across, Divergence, Kind, same_failure
from reprokit.model.reasons import Omission, Reason
from reprokit.pool.client import Client
from reprokit.pool.pool import Pool
from reprokit.read.target import Target
from reprokit.render.repro import NO_GRAPH_CACHES
from reprokit.report.ledger import WHOLE_RUN, Ledger, why_not_healthy
from reprokit.report.progress import Progress
from reprokit.report.report import SCHEMA, Report, Workaround

_WITHOUT_CACHES = Workaround(
    "export " + " ".join(f"{name}={value}" for name, value in NO_GRAPH_CACHES),
    "Run it in the shell that starts the program. In a second run with it, that call was right.",
)


@dataclass(frozen=True)
class Extras:
    expect: Path | None = None
    explain: bool = False
    dump_graphs: Path | None = None
    baseline: Path | None = None


def check(pool: Pool, target: Target, options: Options, progress: Progress, extras: Extras = Extras()) -> Report:
    start, expect = time.monotonic(), extras.expect
    expected = expected_verdict(expect) if expect else None
    known = cost_baseline.read(extras.baseline) if extras.baseline else None
    if extras.dump_graphs:
        dump.check_folder(extras.dump_graphs)
    with tempfile.TemporaryDirectory(dir=pool.scratch) as folder:
        client = client_for(pool, target, options, Path(folder))
        if expected:
            client.options = replace(client.options, own_warning=expected.label)
        client.lists_costs = True
        diagnosis = diagnose(client, target, progress, every_stage=True, patience=CHECKING_PATIENCE)
        if known is not None and extras.baseline:
            diagnosis.costs = cost_baseline.with_known_marked(diagnosis.costs, known, extras.baseline)
        report = report_of(client, diagnosis)
        with _unless_it_fails(report, "which graph is at fault"):
            report.graph_at_fault = find_graph_at_fault(client, diagnosis.table)
        if extras.explain or options.has_tolerance:
            with _unless_it_fails(report, "how large the rounding is"):
                _explain(client, diagnosis, report, extras.explain, progress)
        if extras.dump_graphs and report.compared:
            progress.step(f"saving each stage's graphs in {extras.dump_graphs}")
            dump.dump_graphs(client, diagnosis.cases, extras.dump_graphs)
            report.notes.append(f"what each stage made of {len(diagnosis.cases)} graph(s) is in {extras.dump_graphs}")
    if expected and not (report.fails or report.error):
        report.error = diagnosis.incomplete  # the expected failure may lie in what did not run
    if (
        expected
        and report.fails
        and (verdict := report.verdict)
        and not same_failure(verdict, expected, Across.COMPILERS)
    ):
        wanted = f"{expected.label} {expected.exception}".strip()
        report.error = f"it fails in another way than {expect} says: {verdict.label} {verdict.exception}, not {wanted}."
    report.seconds = time.monotonic() - start
    return report


@contextlib.contextmanager
def _unless_it_fails(report: Report, question: str) -> Iterator[None]:
    """The verdict stands if a closer look cannot be had."""
    try:
        yield
    except (CannotTest, RuntimeError) as error:
        report.notes.append(f"{question} is not known: {Omission.of(error, Reason.UNSUPPORTED).text}")


def _explain(client: Client, diagnosis: Diagnosis, report: Report, op_by_op: bool, progress: Progress) -> None:
    is_numeric = not report.verdict or report.verdict.is_warning or report.verdict.kind in NUMERIC_KINDS
    if is_numeric and not report.rounding:
        progress.step("measuring the rounding")
        report.rounding = explain_rounding(client, [diagnosis.table] if report.fails else diagnosis.tables)
    if op_by_op and report.verdict:
        progress.step("measuring the error along the graph")
        errors = errors_along_graph(client, diagnosis.table)
        report.errors = errors if isinstance(errors, ErrorTable) else None
        report.notes += [errors] if isinstance(errors, str) else filter(None, [errors.note])


def client_for(pool: Pool, target: Target, options: Options, folder: Path) -> Client:
    """A repro is tested in the way that it was made for, unless the user says otherwise."""
    if repro := target.repro:
        repeat = options.repeat or (repro.attempts if repro.attempts > 1 else None)
        dynamic = True if options.dynamic is None and repro.dynamic_fakes else options.dynamic
        fallback_kernels = options.fallback_kernels and repro.fallback_kernels
        options = replace(options, repeat=repeat, dynamic=dynamic, fallback_kernels=fallback_kernels)
        options = replace(options, own_warning=f"{repro.stage}/{repro.kind}")
        if repro.stage == COST and not (options.fake or options.stages or options.judge or options.device):
            options = replace(options, fail_on=options.fail_on or (repro.kind,))
        elif not (options.fake or options.stages or options.judge):
            predicate = OWN_PREDICATE if repro.stage == PREDICATE else None
            options = replace(options, nan=repro.stage == NAN, predicate=predicate)
    return Client.set_up(pool, folder, options)


def report_of(client: Client, diagnosis: Diagnosis) -> Report:
    others = [table.located(divergence) for table in diagnosis.other_findings for divergence in table.findings]
    report = Report(
        diagnosis.table,
        diagnosis.where,
        diagnosis.calls,
        diagnosis.graphs,
        others,
        list(diagnosis.notes),
        client.machine,
        coverage=diagnosis.coverage,
        blame=diagnosis.cause or diagnosis.table.blame,
        tested_workaround=_WITHOUT_CACHES if diagnosis.cause and diagnosis.cause.level == CACHE else None,
        rounding=diagnosis.rounding,
        costs=diagnosis.costs,
        compile_times=diagnosis.compile_times,
        fail_on=client.options.fail_on,
    )
    ledger = diagnosis.ledger or Ledger()
    costs = [cost.as_divergence() for cost in report.failing_costs]
    for found in [*costs, *(() if diagnosis.ledger else diagnosis.table.findings)]:
        ledger.found(WHOLE_RUN, found)
    report.sites, report.remarks = ledger.sites(client.options.is_failure), ledger.remarks
    if report.status == "cannot_test":
        report.error = why_not_healthy(ledger, report.sites)
    report.notes += [remark for remark in report.remarks if remark != report.error]
    if report.fails and report.findings and not report.verdict:
        first = report.findings[0]
        report.error = f"it diverges, but not as --match says: {first}"
    return report


def expected_verdict(path: Path) -> Divergence:
    try:
        stored = json.loads(path.read_bytes())
        if stored["schema"] > SCHEMA:
            raise CannotTest(f"{path} was written by a newer reprokit (schema {stored['schema']}). Upgrade reprokit.")
        verdict = stored["verdict"]
        if verdict is None:
            raise CannotTest(f"{path} holds no verdict to expect. Pass the report of a run that diverged.")
        return Divergence(verdict["stage"], Kind(verdict["kind"]), "", exception=verdict.get("exception") or "")
    except OSError as error:
        raise CannotTest(f"--expect {path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise CannotTest(
            f"{path} is not a reprokit report. Pass the report.json of a run, or the output of --json."
        ) from None

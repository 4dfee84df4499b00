"""`reprokit check`: classify a target."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reprokit.analysis import dump
from reprokit.analysis.errors import ErrorTable, errors_along_graph
from reprokit.analysis.halves import halves_of
from reprokit.classify import Diagnosis
from reprokit.diagnose import CHECKING_PATIENCE, diagnose
from reprokit.errors import CannotTest
from reprokit.execution.lab import Lab
from reprokit.execution.pool import Pool
from reprokit.load.target import Target
from reprokit.options import Options
from reprokit.progress import Progress
from reprokit.report import SCHEMA, Report


@dataclass(frozen=True)
class Extras:
    expect: Path | None = None
    explain: bool = False
    dump_graphs: Path | None = None


def check(pool: Pool, target: Target, options: Options, progress: Progress, extras: Extras = Extras()) -> Report:
    start, expect = time.monotonic(), extras.expect
    expected = expect and expected_verdict(expect)
    if extras.dump_graphs:
        dump.check_folder(extras.dump_graphs)
    with tempfile.TemporaryDirectory(dir=pool.scratch) as folder:
        lab = lab_for(pool, target, options, Path(folder))
        diagnosis = diagnose(lab, target, progress, every_stage=True, patience=CHECKING_PATIENCE)
        report = report_of(lab, diagnosis)
        report.halves = halves_of(lab, diagnosis.table)
        if extras.explain and report.verdict:
            progress.step("measuring the error along the graph")
            errors = errors_along_graph(lab, diagnosis.table)
            report.errors = errors if isinstance(errors, ErrorTable) else None
            report.notes += [errors] if isinstance(errors, str) else filter(None, [errors.note])
        if extras.dump_graphs and report.compared:
            progress.step(f"saving each stage's graphs in {extras.dump_graphs}")
            dump.dump_graphs(lab, diagnosis.cases, extras.dump_graphs)
            report.notes.append(f"what each stage made of {len(diagnosis.cases)} graph(s) is in {extras.dump_graphs}")
    if expected and not (report.verdict or report.error):
        report.error = diagnosis.incomplete  # the expected failure may lie in what did not run
    if expected and (verdict := report.verdict):
        # Across commits and versions, frames and wording move. Only these stay.
        found = {"stage": verdict.stage, "kind": verdict.kind, "exception": verdict.exception or None}
        if verdict.kind == "crash":
            found.pop("exception")
        if any(expected.get(key, value) != value for key, value in found.items()):
            wanted = f"{expected['stage']}/{expected['kind']} {expected.get('exception') or ''}".strip()
            report.error = (
                f"it fails in another way than {expect} says: {verdict.label} {verdict.exception}, not {wanted}."
            )
    report.seconds = time.monotonic() - start
    return report


def lab_for(pool: Pool, target: Target, options: Options, folder: Path) -> Lab:
    """A repro is tested in the way that it was made for, unless the user says otherwise."""
    made_with = {name: value for name, value in target.options if getattr(options, name) == getattr(Options, name)}
    if options.fake or options.stages or options.judge:
        made_with = {name: value for name, value in made_with.items() if name not in ("nan", "predicate")}
    return Lab.set_up(pool, folder, replace(options, **made_with))


def report_of(lab: Lab, diagnosis: Diagnosis) -> Report:
    others = [divergence for table in diagnosis.other_findings for divergence in table.findings]
    report = Report(
        diagnosis.table, diagnosis.where, diagnosis.calls, diagnosis.graphs, others, list(diagnosis.notes), lab.machine
    )
    if report.findings and not report.verdict:
        first = report.findings[0]
        report.error = f"it diverges, but not as --match says: {first}"
    return report


def expected_verdict(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["schema"] > SCHEMA:
            raise CannotTest(f"{path} was written by a newer reprokit (schema {stored['schema']}). Upgrade reprokit.")
        verdict = stored["verdict"]
        if verdict is None:
            raise CannotTest(f"{path} holds no verdict to expect. Pass the report of a run that diverged.")
        return {"stage": verdict["stage"], "kind": verdict["kind"], **verdict}
    except OSError as error:
        raise CannotTest(f"--expect {path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise CannotTest(
            f"{path} is not a reprokit report. Pass the report.json of a run, or the output of --json."
        ) from None

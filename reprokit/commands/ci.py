"""`reprokit check` for CI: several targets, a JUnit file, and a summary in Markdown."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from reprokit.commands import cost_baseline
from reprokit.commands.running import reported
from reprokit.model.errors import CannotTest
from reprokit.model.header import REPRO_MARK
from reprokit.model.reasons import Check
from reprokit.protocol.redaction import redact
from reprokit.protocol.store import write_atomically
from reprokit.read.documents import read_file
from reprokit.render import repro as render
from reprokit.render.text import one_line
from reprokit.report.progress import Progress
from reprokit.report.report import SCHEMA, Report
from reprokit.report.status import Entry, Site, status_of

_COMPILES = re.compile(
    r"(?<!\bre)(?<!\bregex)\.compile\b|\.optimize\(|\btorch_compile\b|\bexport\.export\b"
    r"|\bfrom torch[\w.]* import (\([^)]*|[^\n]*)\b(compile|optimize|export|aoti_compile_and_package)\b"
)
_IS_A_MODEL_FILE = re.compile(r"^def get_inputs|^(model, *)?(inputs|args) *=", re.M)
_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_BESIDE_A_REPRO = ("test_repro.py", "unverified_repro.py", "conftest.py", "setup.py")


def targets_in(spec: str) -> list[str]:
    """The scripts and repros of a folder. One that PyTorch wrote, or that has none, is a single target."""
    if not Path(spec).is_dir():
        return [spec]
    scripts, generated = [], []
    for parent, folders, files in os.walk(spec):
        is_dump = Path(parent).name == "torch_compile_debug" or any(name.startswith("fx_graph_") for name in files)
        folders[:] = [] if is_dump else [name for name in folders if not _is_foreign(Path(parent, name))]
        generated += [parent] if is_dump else []
        for path in (Path(parent, name) for name in files if name.endswith(".py") and name not in _BESIDE_A_REPRO):
            document = None if is_dump else read_file(path, str(path))
            if document and document.is_generated:
                generated.append(str(path))
            elif document and (REPRO_MARK in document.source or _is_a_target(path, document.code or document.source)):
                scripts.append(str(path))
    return sorted(scripts + generated) if scripts else [spec]


def _is_a_target(path: Path, source: str) -> bool:
    """Tell whether a file may compile: itself, or as the script that runs a module beside it which does."""
    if _COMPILES.search(source) or _IS_A_MODEL_FILE.search(source):
        return True
    imported = re.findall(r"(?m)^\s*(?:from|import) +([\w.]+)", source) if "__main__" in source else []
    siblings = (path.parent / f"{name.strip('.').replace('.', '/')}.py" for name in imported)
    return any(file.is_file() and _COMPILES.search(file.read_text(errors="replace")) for file in siblings)


def _is_foreign(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return is_environment or folder.name.startswith((".", "torchinductor_")) or folder.name == "site-packages"


@dataclass
class Reports:
    by_target: dict[str, Report] = field(default_factory=dict)
    error: str | None = None
    interrupted: bool = False

    @property
    def status(self) -> str:
        """A target that cannot be tested is one more site that has not run."""
        tested = [site for report in self.by_target.values() if not report.error for site in report.sites]
        not_run = [Site(name, None, "program", 0, (Entry(Check.RUN),)) for name in self.untested]
        return status_of([*tested, *not_run], self.error, self.interrupted)

    @property
    def diverging(self) -> list[str]:
        return [name for name, report in self.by_target.items() if report.status == "diverges"]

    @property
    def untested(self) -> list[str]:
        return [name for name, report in self.by_target.items() if report.status == "cannot_test"]

    def as_json(self) -> dict[str, Any]:
        targets = [{"target": name, **report.as_json()} for name, report in self.by_target.items()]
        first = next((target for target in targets if target["target"] in self.diverging), None)
        return {
            "schema": SCHEMA,
            "status": self.status,
            "sites": [site for target in targets for site in target["sites"]],
            "verdict": first and first["verdict"],
            "stages": first["stages"] if first else [],
            "findings": [{"target": each["target"], **finding} for each in targets for finding in each["findings"]],
            "targets": targets,
            "error": self.error,
        }

    def show(self) -> None:
        for name, report in self.by_target.items():
            print(f"== {one_line(name)}", flush=True)
            report.show()
            print(f"Not tested: {one_line(report.error, 2000)}\n" if report.error else "", flush=True)
        healthy = len(self.by_target) - len(self.diverging) - len(self.untested)
        fail = "fail" if any(report.failing_costs for report in self.by_target.values()) else "diverge"
        print(f"{len(self.diverging)} {fail}, {len(self.untested)} cannot be tested, {healthy} show no divergence")


def check_junit_path(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotTest(f"--junit {path} cannot be written: {error.strerror}.") from None
    if path.is_dir() or path.suffix == ".py" or not os.access(path.parent, os.W_OK):
        raise CannotTest(f"--junit {path} is no place for an XML file. Name another.")


def write_junit(path: Path, reports: Reports) -> None:
    def clean(text: str) -> str:
        return _NOT_IN_XML.sub("?", redact(text))

    skipped = [name for name, report in reports.by_target.items() if not (report.error or report.compared)]
    counts = {"tests": reports.by_target, "failures": reports.diverging, "errors": reports.untested, "skipped": skipped}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {key: str(len(names)) for key, names in counts.items()}, name="reprokit"
    )
    for name, report in reports.by_target.items():
        case = ElementTree.SubElement(
            suite, "testcase", classname="reprokit", name=clean(name), time=f"{report.seconds:.1f}"
        )
        if report.error:
            ElementTree.SubElement(case, "error", message=clean(report.error))
        elif report.failing_costs and not report.diverges:
            worst = report.failing_costs[0]
            failure = ElementTree.SubElement(case, "failure", type=f"cost/{worst.kind}", message=clean(worst.message))
            failure.text = clean(str(report))
        elif report.verdict and report.fails:
            failure = ElementTree.SubElement(
                case, "failure", type=clean(report.verdict.label), message=clean(report.verdict.message)
            )
            failure.text = clean(f"{report}\n\n{report.verdict.detail}".strip())
        elif name in skipped:
            ElementTree.SubElement(case, "skipped", message="nothing real was compared")
        if report.notes:
            ElementTree.SubElement(case, "system-out").text = clean("\n".join(report.notes))
    write_atomically(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def append_summary(reports: Reports) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as summary:
            summary.write(render.fill("summary.md", reports=reports))


def _update_baseline(baseline: Path, reports: Reports) -> None:
    if reports.untested:
        return print(
            f"reprokit: {baseline} is left as it was, since {one_line(reports.untested[0])} was not tested",
            file=sys.stderr,
        )
    for report in reports.by_target.values():
        report.accept_costs()
    return cost_baseline.write(baseline, (cost for report in reports.by_target.values() for cost in report.costs))


def check_targets(
    specs: tuple[str, ...],
    check: Callable[[str], Report],
    junit: Path | None,
    progress: Progress,
    new_baseline: Path | None = None,
) -> Report | Reports:
    """Check each target, and write the files for CI. A single target gives its own report."""
    if junit:
        check_junit_path(junit)
    if new_baseline and new_baseline.exists():
        cost_baseline.read(new_baseline)  # which refuses to write over any other file
    names = list(dict.fromkeys(name for spec in specs for name in targets_in(spec)))
    reports = Reports()
    for number, name in enumerate(names, 1):
        if len(names) > 1:
            progress.step(f"target {number} of {len(names)}: {name}")
        reports.by_target[name] = reported(partial(check, name))
    if new_baseline:
        _update_baseline(new_baseline, reports)
    if junit:
        write_junit(junit, reports)
    try:
        append_summary(reports)
    except OSError as error:
        print(f"reprokit: $GITHUB_STEP_SUMMARY cannot be written: {error.strerror}", file=sys.stderr)
    return reports.by_target[names[0]] if names == [specs[0]] else reports

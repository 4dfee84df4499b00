"""The files beside a repro: the report, a regression test, and a bug report in the fields of PyTorch's form."""

from __future__ import annotations

import json

from reprokit.minify.output import Output
from reprokit.model.graph import Graph
from reprokit.protocol.redaction import without_tokens
from reprokit.render import repro as render
from reprokit.render.text import public, without_folders
from reprokit.report.report import Report

GITHUB_LIMIT = 65_536  # characters in an issue
_ROOM_TO_ADD = 1_500  # for a few words of the reporter's own
_LONGEST_LOG, _SHORTEST_PART = 20_000, 3_000


def write_documents(output: Output, report: Report, with_test: bool = True) -> None:
    reduction = report.reduction
    assert reduction
    texts = {}
    if reduction.verified:
        texts["issue.md"] = issue(report, output.has_data)
        if with_test:
            texts["test_repro.py"] = render.fill("test_repro.py", verdict=report.verdict, has_data=output.has_data)
    reduction.documents = tuple(texts)
    if left := [name for name in output.foreign_files() if name not in (*texts, "report.json")]:
        report.notes.append(f"not of this run, and left as they were in the output folder: {', '.join(left)}")
    for name, text in texts.items():
        output.write(name, text)
    output.write("report.json", json.dumps(report.as_json(), indent=2) + "\n")


def issue(report: Report, has_data: bool) -> str:
    """Return the bug report, with as much of each part as fits. A repro that is cut would be none, so it goes whole."""
    reduction, verdict, case = report.reduction, report.verdict, report.table and report.table.case
    assert reduction and verdict and case
    nodes = case.graph.all_nodes() if isinstance(case.program, Graph) else ()
    ops = list(dict.fromkeys(node.op for node in sorted(nodes, key=lambda node: node.commonness)))
    log, environment = public(reduction.output or verdict.detail or verdict.message), public(reduction.environment)
    for repro in (without_folders(without_tokens(reduction.text)), None):
        for longest in (_LONGEST_LOG, _SHORTEST_PART):
            text = render.fill(
                "issue.md",
                report=report,
                verdict=verdict,
                reduction=reduction,
                ops=ops,
                cuda=case.uses_cuda,
                has_data=has_data,
                repro=repro,
                log=_abridged(log, longest),
                environment=_abridged(environment, longest),
            )
            # A form's lines end in CRLF, and a browser counts UTF-16 units.
            if len(text.encode("utf-16-le", "replace")) // 2 + text.count("\n") <= GITHUB_LIMIT - _ROOM_TO_ADD:
                return text
    return text


def _abridged(text: str, longest: int) -> str:
    if len(text) <= longest:
        return text
    return f"{text[: longest // 3]}\n[{len(text) - longest:,} characters left out]\n{text[longest // 3 - longest :]}"

"""Turn a suspect of the exact comparisons into a finding, by cutting out its ops until they fail in the usual way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from reprokit.diagnose.findings import Findings
from reprokit.model.blame import Blame
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.cut import closure, keep
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Graph, Ref
from reprokit.model.outcome import EAGER, NUMERIC_KINDS, is_compiling
from reprokit.model.reasons import Reason
from reprokit.pool.client import Client
from reprokit.pool.recorder import ValueRecorder

_MOST_SUSPECTS = 4
_MOST_NEIGHBOURS = 24


def confirm_suspects(
    client: Client, findings: Findings, table: Classification, classify: Callable[[Case], Classification]
) -> Classification:
    """Return the table of the first suspect that fails alone, or else this one with its suspects settled."""
    case, verdict = table.case, table.verdict
    fails = verdict is not None and table.blames_compiler
    if case is None or table.blame or (fails and verdict and verdict.kind not in NUMERIC_KINDS):
        return table
    suspects, recorder = _distinct(table.inspection.suspects), ValueRecorder(client)
    for suspect in suspects:
        for small in _cuts(case, suspect, recorder):
            if not (found := _numeric_failure(small, classify)):
                continue
            confirmed = replace(suspect, is_clear=True)
            if fails:
                return table.with_inspection(replace(table.inspection, suspects=(confirmed,)))
            names = {case.graph.nodes[line].name for line in suspect.lines}
            lines = tuple(line for line, node in enumerate(small.graph.nodes) if node.name in names)
            findings.cut_from[small.digest] = case
            findings.note(
                "rounding hides this fault in the graph's results, so the verdict is of the blamed ops alone, on their "
                + ("real inputs" if _dtypes(small) <= _dtypes(case) else "real inputs widened to float32")
            )
            return found.with_inspection(replace(table.inspection, suspects=(replace(confirmed, lines=lines),)))
    for suspect in suspects if not fails else ():
        _explain(findings, case, suspect)
    return table.with_inspection(replace(table.inspection, suspects=()))


def _distinct(suspects: tuple[Blame, ...]) -> list[Blame]:
    """Order them by how likely they are faults. Later calls that compile again repeat the first one's."""
    by_kind = {(suspect.level, suspect.ops, suspect.phase): suspect for suspect in reversed(suspects)}
    return sorted(by_kind.values(), key=lambda suspect: (not suspect.is_clear, -suspect.error))[:_MOST_SUSPECTS]


def _dtypes(case: Case) -> set[str]:
    return {tensor.dtype for _, tensor in case.all_tensors()}


def _cuts(case: Case, suspect: Blame, recorder: ValueRecorder) -> Iterator[Case]:
    """Yield the suspect's ops with more and more around them. Float32 comes first, since it hides the least."""
    case = replace(case, calls=case.calls[: suspect.call + 1])
    graph, tried = case.graph, set()
    names = blamed = {graph.nodes[line].name for line in suspect.lines if line < len(graph.nodes)}
    builds: list[Callable[[], Case | None]] = []
    for _ in range(0 if not names else 4 if suspect.is_clear else 2):
        builds.append(partial(keep, case, closure(graph, names, recorder.values(case)), recorder))
        names = names | _neighbours(graph, names)
    if blamed and (suspect.is_clear or not suspect.is_in_a_kernel):  # it may take the whole graph's patterns or fusions
        outputs = tuple(Ref(name) for name in sorted(blamed) if Ref(name) not in graph.outputs)
        builds.append(partial(case.with_graph, replace(graph, outputs=graph.outputs + outputs)))
    for cut in filter(None, (build() for build in builds)):
        for variant in (cut if cut.launches_kernels else recorder.in_float32(cut), cut):
            if variant.digest not in tried:
                tried.add(variant.digest)
                yield variant


def _neighbours(graph: Graph, names: set[str]) -> set[str]:
    operands = [operand for name in names for operand in graph.by_name[name].operands if operand in graph.by_name]
    users = [node.name for node in graph.nodes if not names.isdisjoint(node.operands)]
    return set(sorted(operands)[:_MOST_NEIGHBOURS] + users[:_MOST_NEIGHBOURS])


def _numeric_failure(case: Case, classify: Callable[[Case], Classification]) -> Classification | None:
    with suppress(Unsupported):
        table = classify(case)
        verdict = table.verdict
        if verdict and verdict.kind in NUMERIC_KINDS and is_compiling(verdict.stage):
            return None if table.outcome(EAGER).divergence else table
    return None


def _explain(findings: Findings, case: Case, suspect: Blame) -> None:
    at = next((case.graph.nodes[n].location for n in suspect.lines if n < len(case.graph.nodes)), None)
    text = f"{suspect}{f' at {at.file}:{at.line}' if at else ''} changes values by {suspect.error:.1e} of their norm"
    if suspect.is_clear and not suspect.precedes_inductor:
        text += ", which is more than rounding, but its ops do not fail alone and the results agree."
        findings.ledger.omit_run(Reason.UNEXPLAINED, text)
    elif not suspect.is_in_a_kernel:
        findings.note(f"{text}. Alone, its ops agree with eager up to rounding, so this is an approximation by design")

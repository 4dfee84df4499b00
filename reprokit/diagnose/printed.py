"""From the graphs of a file to the first that diverges."""

from __future__ import annotations

from dataclasses import replace

from reprokit.diagnose.assemble import Assembled, assemble
from reprokit.diagnose.findings import site_of
from reprokit.diagnose.ladder import propagated, without_results
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.classification import Classification, Coverage, Diagnosis
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import DYNAMO, EAGER, FAKE, Kind, is_compiling, uses_dynamo
from reprokit.model.reasons import EVERY_CHECK, RESULTS, Check, Omission, Reason
from reprokit.pool.client import Client
from reprokit.read.complete import completed
from reprokit.read.documents import Found
from reprokit.read.target import Target
from reprokit.report.report import untestable

_MAX_NOTES = 12


def chosen_graphs(target: Target, number: int | None) -> dict[int, Found]:
    graphs = dict(enumerate(target.graphs, 1))
    if number is not None and number not in graphs:
        raise CannotTest(f"--graph {number}: {target.name} holds {len(graphs)} graph(s). --list shows them.")
    return graphs if number is None else {number: graphs[number]}


def examine_graphs(tester: Tester, target: Target) -> Diagnosis:
    client, findings = tester.client, tester.findings
    graphs = chosen_graphs(target, client.options.graph)
    notes: dict[int, list[str]] = {}
    ledger, problems = findings.ledger, list[str]()
    for number, found in graphs.items():
        tester.progress.step(f"checking graph {number} of {len(target.graphs)}")
        ledger.open(site := site_of(number), found.file, found.line or None, "printed graph", 1)
        try:
            built = assemble(client, target, completed(found, client.options.inputs, len(graphs) == 1))
            if tester.is_new(built.case):
                title, table = f" ({found.title})" if found.title else "", _classify(tester, built, found)
                findings.add(number, f"graph {number}{title}, at {found.place}", table)
                _enter(tester, number, table)
                notes[number] = built.notes
            else:
                ledger.omit(site, EVERY_CHECK, Reason.SAME_GRAPH)
        except CannotTest as error:
            if len(graphs) == 1:
                raise
            problems.append(f"graph {number} cannot be tested: {error}")
            ledger.omit(site, EVERY_CHECK, replace(Omission.of(error, Reason.UNSUPPORTED), message=problems[-1]))
        if findings.blames_compiler() and not tester.every_stage:
            break
    tester.look_for_rare_failures()

    first, tested = findings.first, len(graphs) - len(problems)
    if first is None and problems:
        more = f" {len(problems) - 1} more cannot be tested." if len(problems) > 1 else ""
        others = f" The other {tested} show no divergence, and --graph N tests one alone." if tested else ""
        raise untestable(problems[0] + more + others, ledger)
    shown = [
        f"graph {number}: {note}" if len(graphs) > 1 else note
        for number in ([first.position] if first else notes)
        for note in notes[number]
    ]
    if sum(": invented, " in note for note in shown) > 2:  # every graph of a log has this note
        shown = [note for note in shown if ": invented, " not in note]
        shown.insert(0, "what the graphs lack, such as their values, was invented; --graph N says what")
    findings.notes[:0] = _abridged(shown)
    compared = tested if findings.tested[0].table.outcome(EAGER).status != "skipped" else 0
    rest = (("it cannot be tested", len(problems)), ("there is no CUDA device", tested - compared))
    coverage = Coverage(len(graphs), compared, tuple(entry for entry in rest if entry[1]), findings.inspection)
    return replace(findings.diagnosis(tested, tested), coverage=coverage)


def _enter(tester: Tester, number: int, table: Classification) -> None:
    """A printed graph has no real results, so those of the workers' compilations count as its own."""
    ledger, site, options = tester.findings.ledger, site_of(number), tester.client.options
    ledger.enter_stages(site, table, number)
    ledger.omit(site, [Check.PYTHON_STATE], Reason.NOT_APPLICABLE)
    if not any(is_compiling(outcome.stage) and outcome.status != "skipped" for outcome in table.outcomes):
        return ledger.omit(site, RESULTS, without_results(options, table))
    has_backward = bool(table.case and table.case.settings.backward)
    ledger.passed(site, RESULTS if has_backward else (Check.OUTPUTS, Check.MUTATION), number)
    if has_backward or options.backward is not None:
        return ledger.omit(site, [Check.GRADIENTS], Reason.NOT_SELECTED)
    text = "the file states no backward pass, so gradients were not tested; --backward adds one"
    return ledger.omit(site, [Check.GRADIENTS], Omission(Reason.NO_BACKWARD, text))


def _abridged(notes: list[str]) -> list[str]:
    rest = [f"and {len(notes) - _MAX_NOTES} more such notes"] if len(notes) > _MAX_NOTES else []
    return notes[:_MAX_NOTES] + rest


def _classify(tester: Tester, built: Assembled, found: Found) -> Classification:
    client, case = tester.client, built.case
    if built.eager.status == "skipped":
        return propagated(client, case)
    if any(map(uses_dynamo, client.options.selected(case.settings.backend))) and not built.eager.divergence:
        case = _as_one_graph(client, built, found)
    return tester.down_the_ladder(case, built.eager)


def _as_one_graph(client: Client, built: Assembled, found: Found) -> Case:
    """It was one graph when it was printed. A graph break now would leave ops untested, unseen."""
    whole = built.case.with_settings(fullgraph=True)
    in_one = client.run(whole, DYNAMO, built.eager).divergence
    if in_one is None or in_one.kind != Kind.ERROR:
        return whole
    in_parts = client.run(built.case, DYNAMO, built.eager).divergence
    if in_parts is None:
        built.notes.append(f"Dynamo breaks this graph, so some of its ops ran uncompiled ({in_one.message})")
        return built.case
    internal = built.case.uses_private_calls or any(
        n.subgraphs or "higher_order" in n.target for n in whole.graph.all_nodes()
    )
    if internal and in_parts.kind == Kind.ERROR and not client.run(whole, FAKE, built.eager).divergence:
        raise Unsupported(
            f"{found.place}: Dynamo cannot trace the compiler's own ops in this graph again ({in_parts.message}). "
            "Pass the script that it came from; --fake works without Dynamo."
        )
    return built.case

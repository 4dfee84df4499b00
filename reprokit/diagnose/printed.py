"""From the graphs of a file to the first that diverges."""

from __future__ import annotations

from reprokit.core.case import Case
from reprokit.core.classification import Classification, Diagnosis, merged
from reprokit.core.errors import CannotTest, Unsupported
from reprokit.core.outcome import DYNAMO, FAKE, Kind, uses_dynamo
from reprokit.core.progress import Progress
from reprokit.diagnose.assemble import Assembled, assemble
from reprokit.diagnose.ladder import propagated, retry_if_healthy
from reprokit.diagnose.repeats import REPEAT_NOTE, classify_with_repeats
from reprokit.pool.client import Client
from reprokit.read.complete import completed
from reprokit.read.documents import Found
from reprokit.read.target import Target

_MAX_NOTES = 12


def chosen_graphs(target: Target, number: int | None) -> dict[int, Found]:
    graphs = dict(enumerate(target.graphs, 1))
    if number is not None and number not in graphs:
        raise CannotTest(f"--graph {number}: {target.name} holds {len(graphs)} graph(s). --list shows them.")
    return graphs if number is None else {number: graphs[number]}


def examine(client: Client, target: Target, progress: Progress, *, every_stage: bool, patience: float) -> Diagnosis:
    graphs = chosen_graphs(target, client.options.graph)
    tables: dict[int, Classification] = {}
    notes: dict[int, list[str]] = {}
    problems: list[str] = []
    digests: set[str] = set()
    for number, found in graphs.items():
        progress.step(f"checking graph {number} of {len(target.graphs)}")
        try:
            built = assemble(client, target, completed(found, client.options.inputs, len(graphs) == 1))
            if built.case.digest not in digests:  # ranks and recompilations repeat graphs
                digests.add(built.case.digest)
                notes[number] = built.notes
                tables[number] = _classify(client, built, found, every_stage)
                if not tables[number].verdict:
                    tables[number] = retry_if_healthy(client, tables[number], patience / len(graphs))
                elif tables[number].blames_compiler and not every_stage:
                    break
        except CannotTest as error:
            if len(graphs) == 1:
                raise
            problems.append(f"graph {number} cannot be tested: {error}")

    diverged = {number: table for number, table in tables.items() if table.verdict}
    first = min(diverged, key=lambda number: (not diverged[number].blames_compiler, number), default=None)
    tested = len(graphs) - len(problems)
    if first is None and problems:
        others = f" The other {tested} show no divergence, and --graph N tests one alone." * bool(tested)
        raise CannotTest(problems[0] + f" {len(problems) - 1} more cannot be tested." * (len(problems) > 1) + others)
    shown = [
        f"graph {number}: " * (len(graphs) > 1) + note
        for number in ([first] if first else notes)
        for note in notes[number]
    ]
    if sum(": invented, " in note for note in shown) > 2:  # every graph of a log has this note
        shown = [note for note in shown if ": invented, " not in note]
        shown.insert(0, "what the graphs lack, such as their values, was invented; --graph N says what")
    shown = _abridged(shown) + _abridged(problems)
    cases = [table.case for table in ([tables[first]] if first else tables.values()) if table.case]
    if first is None:
        if client.options.backward is None and not any(t.case and t.case.settings.backward for t in tables.values()):
            shown.append("the file states no backward pass, so gradients were not tested; --backward adds one")
        unmatched = [table for table in tables.values() if table.findings]
        return Diagnosis(merged(list(tables.values())), None, tested, tested, shown, None, unmatched, cases)
    title = f" ({graphs[first].title})" * bool(graphs[first].title)
    others_found = [table for number, table in tables.items() if number != first and table.findings]
    return Diagnosis(
        tables[first],
        f"graph {first}{title}, at {graphs[first].place}",
        tested,
        tested,
        shown,
        None,
        others_found,
        cases,
    )


def _abridged(notes: list[str]) -> list[str]:
    return notes[:_MAX_NOTES] + [f"and {len(notes) - _MAX_NOTES} more such notes"] * (len(notes) > _MAX_NOTES)


def _classify(client: Client, built: Assembled, found: Found, every_stage: bool) -> Classification:
    case = built.case
    if built.eager.status == "skipped":
        return propagated(client, case)
    if not every_stage:  # a reduction may follow
        client.spreads = True
        client.warm_up_workers(case)
    if any(map(uses_dynamo, client.options.selected(case.settings.backend))) and not built.eager.divergence:
        case = _as_one_graph(client, built, found)
    table = classify_with_repeats(client, case, built.eager, every_stage)
    built.notes.extend([REPEAT_NOTE] * bool(table.verdict and table.verdict.call))
    return table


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

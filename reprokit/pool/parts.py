"""Compare the passes on parts of a graph, where the whole is too large or repeats itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from reprokit.model.blame import Inspection
from reprokit.model.case import Case
from reprokit.model.cut import Recorder, closure, keep
from reprokit.model.errors import OutOfMemory, Unsupported
from reprokit.model.outcome import Outcome


def with_parts_compared(
    case: Case, whole: Inspection, recorder: Recorder, run: Callable[[Case], Outcome]
) -> Inspection:
    """Return the inspection with what its parts show, in terms of the whole case. The parts count as one graph."""
    found = []
    for call, lines in whole.parts:
        try:
            found.append(_inspect_part(replace(case, calls=case.calls[: call + 1]), lines, recorder, run))
        except (Unsupported, OutOfMemory) as error:
            found.append(Inspection(graphs_left_out=((f"a part of it cannot be run alone: {error}", 1),)))
        if any(suspect.is_clear and not suspect.precedes_inductor for suspect in found[-1].suspects):
            break  # whatever the other parts show, the graph is not healthy
    parts = Inspection.total(found)
    left_out = tuple((why, 1) for why, _ in parts.graphs_left_out if why not in dict(whole.graphs_left_out))
    parts = replace(parts, graphs=min(parts.graphs, 1), graphs_left_out=left_out, parts=())
    return Inspection.total([replace(whole, parts=()), parts])


def _inspect_part(case: Case, lines: tuple[int, ...], recorder: Recorder, run: Callable[[Case], Outcome]) -> Inspection:
    names = {node.name for line, node in enumerate(case.graph.nodes) if line in lines}
    if not (part := keep(case, closure(case.graph, names, recorder.values(case)), recorder)):
        raise Unsupported("its inputs cannot be recorded")
    outcome = run(part)
    if not (
        outcome.inspection
        and any((outcome.inspection.graphs, outcome.inspection.graphs_left_out, outcome.inspection.faults))
    ):
        raise Unsupported(outcome.message or "it is too large, or Inductor does not compile it")
    in_the_whole = {node.name: line for line, node in enumerate(case.graph.nodes)}
    places = [in_the_whole[node.name] for node in part.graph.nodes]
    suspects = (
        replace(suspect, lines=tuple(places[line] for line in suspect.lines if line < len(places)))
        for suspect in outcome.inspection.suspects
    )
    return replace(outcome.inspection, suspects=tuple(suspects))

"""Find out whether the forward or the backward graph is at fault, and whether the partitioner matters."""

from __future__ import annotations

from typing import Any

from reprokit.model.classification import Classification, GraphAtFault
from reprokit.model.errors import Unsupported
from reprokit.model.outcome import BUILTIN_STAGES, DYNAMO, EAGER, INDUCTOR, Across, Kind, same_failure, uses_dynamo
from reprokit.pool.client import Client, Query
from reprokit.protocol.jobs import AotChange, ChangeAotAutograd


def find_graph_at_fault(client: Client, table: Classification) -> GraphAtFault | None:
    case, verdict = table.case, table.verdict
    if not (case and verdict and uses_dynamo(verdict.stage)):
        return None
    if verdict.stage == DYNAMO or not case.settings.backward or verdict.kind == Kind.TIMEOUT:
        return GraphAtFault(verdict.phase)

    def still_fails(change: AotChange) -> bool | None:
        """Return whether it still fails after the change.

        Return None if the backend does not use AOTAutograd, or now fails in another way.
        """
        events: list[Any] = []
        query = Query(change=ChangeAotAutograd(change), on_event=events.append)
        try:
            found = client.run(case, verdict.stage, table.outcome(EAGER), query).divergence
        except Unsupported:
            return None
        is_other = found and not same_failure(found, verdict, Across.COMPILERS)
        return None if is_other or change not in events else found is not None

    at_fault = verdict.phase
    # Wrong gradients may come from values that the compiled forward graph saved, which no output shows.
    compiles_graphs = verdict.stage == INDUCTOR or verdict.stage not in BUILTIN_STAGES
    if compiles_graphs and verdict.kind == Kind.GRADIENTS and still_fails(AotChange.UNCOMPILED_BACKWARD):
        earlier = [o for o in table.outcomes if o.stage == "aot_eager_decomp_partition" and o.status == "ok"]
        at_fault = "forward" if earlier else at_fault
    same = still_fails(AotChange.OTHER_PARTITIONER)
    return GraphAtFault(at_fault, None if same is None else not same)

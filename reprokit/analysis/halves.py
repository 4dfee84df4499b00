"""Whether the forward or the backward graph is at fault, and whether the partitioner matters."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from reprokit.classify import Classification
from reprokit.errors import Unsupported
from reprokit.execution import channel
from reprokit.execution.lab import Ask, Lab
from reprokit.outcome import BUILTIN_STAGES, DYNAMO, EAGER, INDUCTOR, uses_dynamo

_USED = "AOTAutograd was used"


@dataclass(frozen=True)
class Halves:
    at_fault: str  # forward or backward
    partitioners_differ: bool | None = None  # None where no graph is partitioned

    def __str__(self) -> str:
        if self.partitioners_differ is None:
            return f"the {self.at_fault} graph"
        which = "only one of the default and min-cut partitioners" if self.partitioners_differ else "either partitioner"
        return f"the {self.at_fault} graph, with {which}"


def changed(change: str) -> AbstractContextManager[None]:
    from reprokit import compat

    return compat.changed_aot_autograd(change, lambda: channel.emit(_USED))


def halves_of(lab: Lab, table: Classification) -> Halves | None:
    case, verdict = table.case, table.verdict
    if not (case and verdict and uses_dynamo(verdict.stage)):
        return None
    if verdict.stage == DYNAMO or not case.settings.backward or verdict.kind == "timeout":
        return Halves(verdict.phase)

    def still_fails(change: str) -> bool | None:
        """None if the backend does without AOTAutograd, or now fails in another way."""
        events: list[Any] = []
        ask = Ask(around=(f"{__name__}:changed", change), on_event=events.append)
        try:
            found = lab.run(case, verdict.stage, table.outcome(EAGER), ask).divergence
        except Unsupported:
            return None
        is_other = found and (found.kind, found.exception) != (verdict.kind, verdict.exception)
        return None if is_other or _USED not in events else found is not None

    at_fault = verdict.phase
    # Wrong gradients may come from values that the compiled forward graph saved, which no output shows.
    compiles_graphs = verdict.stage == INDUCTOR or verdict.stage not in BUILTIN_STAGES
    if compiles_graphs and verdict.kind == "gradients" and still_fails("uncompiled backward"):
        earlier = [o for o in table.outcomes if o.stage == "aot_eager_decomp_partition" and o.status == "ok"]
        at_fault = "forward" if earlier else at_fault
    same = still_fails("other partitioner")
    return Halves(at_fault, None if same is None else not same)

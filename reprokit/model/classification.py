"""What the stages made of a case, and of a whole target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from reprokit.model.blame import Blame, Inspection
from reprokit.model.case import Case
from reprokit.model.costs import CompileTime, Cost
from reprokit.model.graph import Graph, Node
from reprokit.model.outcome import BUILTIN_STAGES, DYNAMO, EAGER, FAKE, NUMERIC_KINDS, Divergence, Outcome
from reprokit.model.rounding import Rounding

if TYPE_CHECKING:
    from reprokit.report.ledger import Ledger


def precedence(divergence: Divergence) -> tuple[bool, bool, int]:
    rank = 0 if divergence.is_between_sides else {EAGER: 1, FAKE: 2}.get(divergence.stage, 0)
    return divergence.is_warning, divergence.is_about_strides, rank


def _is_latent(outcome: Outcome) -> bool:
    return any(divergence.is_latent for divergence in outcome.divergences)


@dataclass(frozen=True)
class Classification:
    case: Case | None  # None for a failure that shows only in the whole script
    outcomes: tuple[Outcome, ...]
    match: str | None = None
    pinned: Divergence | None = None  # the failure that a repro was made for, which stays the verdict

    @property
    def findings(self) -> list[Divergence]:
        return [divergence for outcome in self.outcomes for divergence in outcome.divergences]

    @property
    def verdict(self) -> Divergence | None:
        """The first error, else the first warning. Compiling stages come first, then eager, then the fake stage."""
        heads = [d for o in self.outcomes for d in o.divergences[: None if o.stage == FAKE or _is_latent(o) else 1]]
        heads.sort(key=precedence)
        return self.pinned or next((divergence for divergence in heads if divergence.matches(self.match)), None)

    @property
    def blames_compiler(self) -> bool:
        """Tell whether the verdict is an error of a compiling stage, so that nothing later can take its place."""
        return self.verdict is not None and precedence(self.verdict) == (False, False, 0)

    @property
    def inspection(self) -> Inspection:
        return Inspection.total(outcome.inspection for outcome in self.outcomes if outcome.inspection)

    @property
    def blame(self) -> Blame | None:
        """Return the step of the compiler that explains a verdict of wrong numbers, if one clearly does."""
        verdict = self.verdict
        if not (verdict and verdict.kind in NUMERIC_KINDS and self.blames_compiler) or verdict.stage == DYNAMO:
            return None
        needs_inductor = verdict.stage not in BUILTIN_STAGES[:-1]
        fitting = [s for s in self.inspection.suspects if s.is_clear and (needs_inductor or s.precedes_inductor)]
        # The fault of a forward pass spoils the backward pass too.
        return max(fitting, key=lambda suspect: (suspect.phase == "forward", suspect.error), default=None)

    @property
    def blamed_nodes(self) -> list[Node]:
        if not (self.blame and self.case and isinstance(self.case.program, Graph)):
            return []
        return [node for line, node in enumerate(self.case.program.nodes) if line in self.blame.lines]

    def located(self, divergence: Divergence) -> Divergence:
        """Give a finding the op that it points at, or the most telling of those that are blamed or left."""
        nodes = self.case.program.nodes if self.case and isinstance(self.case.program, Graph) else ()
        if divergence.line is not None:
            suspected = list(nodes[divergence.line :][:1])
        else:
            is_blamed = divergence.kind in NUMERIC_KINDS and self.blamed_nodes
            suspected = self.blamed_nodes if is_blamed else list(nodes) if self.pinned or len(nodes) == 1 else []
        if (node := min(suspected, key=lambda node: node.commonness, default=None)) is None:
            return divergence
        return replace(divergence, op=divergence.op or node.op, source=divergence.source or node.location)

    def with_inspection(self, inspection: Inspection) -> Classification:
        *earlier, last = (replace(outcome, inspection=None) for outcome in self.outcomes)
        return replace(self, outcomes=(*earlier, replace(last, inspection=inspection)))

    def as_latent(self, is_spared: Callable[[Divergence], bool]) -> Classification:
        """Make warnings of the findings that the program's own run does not meet."""
        outcomes = (
            replace(o, divergences=tuple(replace(d, is_latent=d.is_latent or is_spared(d)) for d in o.divergences))
            for o in self.outcomes
        )
        return replace(self, outcomes=tuple(outcomes))

    def on_rank(self, rank: int | None) -> Classification:
        outcomes = (replace(o, divergences=tuple(replace(d, rank=rank) for d in o.divergences)) for o in self.outcomes)
        return replace(self, outcomes=tuple(outcomes), pinned=self.pinned and replace(self.pinned, rank=rank))

    def outcome(self, stage: str) -> Outcome:
        return next(outcome for outcome in self.outcomes if outcome.stage == stage)

    def with_outcome(self, changed: Outcome) -> Classification:
        return replace(self, outcomes=tuple(changed if old.stage == changed.stage else old for old in self.outcomes))


@dataclass(frozen=True)
class Coverage:
    calls: int = 0
    compared: int = 0
    not_compared: tuple[tuple[str, int], ...] = ()  # each reason, with its number of calls
    inspection: Inspection = field(default_factory=Inspection)

    def as_json(self) -> dict[str, object]:
        rest = [{"reason": reason, "calls": calls} for reason, calls in self.not_compared]
        return {"calls": self.calls, "compared": self.compared, "not_compared": rest, **self.inspection.as_json()}


@dataclass
class Diagnosis:
    table: Classification
    where: str | None = None  # the call that diverges
    calls: int = 0
    graphs: int = 0
    notes: list[str] = field(default_factory=list)
    size: dict[str, int] | None = None  # of the call's graph, where the case is only one function of it
    other_findings: list[Classification] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)  # the one with the verdict, or all that are still at hand
    incomplete: str | None = None  # why the target stopped before its end
    opened: set[Path] = field(default_factory=set)  # files with the names of output files, which the target opened
    coverage: Coverage | None = None
    ledger: Ledger | None = None  # none for a run that is resumed
    costs: list[Cost] = field(default_factory=list)
    compile_times: list[CompileTime] = field(default_factory=list)
    cause: Blame | None = None  # a cache or a guard
    rounding: Rounding | None = None
    tables: list[Classification] = field(default_factory=list)  # of all graphs
    whole_graph: Case | None = None  # where the verdict is of a few ops that were cut from it
    whole_call: Case | None = None  # snapshots of the call with the verdict, after those of earlier ones


def merged(tables: list[Classification]) -> Classification:
    """One table for several graphs: each stage with the least reassuring outcome that it had."""
    rank = ("diverged", "unsupported", "ok", "skipped")
    outcomes: dict[str, Outcome] = {}
    for outcome in (outcome for table in tables for outcome in table.outcomes):
        options = (outcomes.get(outcome.stage, outcome), outcome)
        outcomes[outcome.stage] = min(options, key=lambda o: (rank.index(o.status), o.message is None))
    return replace(tables[0], outcomes=tuple(outcomes.values()))


@dataclass(frozen=True)
class GraphAtFault:
    at_fault: str  # forward or backward
    partitioners_differ: bool | None = None  # None where no graph is partitioned

    def __str__(self) -> str:
        if self.partitioners_differ is None:
            return f"the {self.at_fault} graph"
        which = "only one of the default and min-cut partitioners" if self.partitioners_differ else "either partitioner"
        return f"the {self.at_fault} graph, with {which}"

"""What the stages made of a case, and of a whole target."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from reprokit.core.case import Case
from reprokit.core.outcome import EAGER, FAKE, Divergence, Outcome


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
        """The earliest compiling stage that diverges, else eager's own failure, else the fake stage's."""
        heads = [d for o in self.outcomes for d in (o.divergences if o.stage == FAKE else o.divergences[:1])]
        heads.sort(key=lambda divergence: {EAGER: 1, FAKE: 2}.get(divergence.stage, 0))
        return self.pinned or next((divergence for divergence in heads if divergence.matches(self.match)), None)

    @property
    def blames_compiler(self) -> bool:
        return self.verdict is not None and self.verdict.stage not in (EAGER, FAKE)

    def outcome(self, stage: str) -> Outcome:
        return next(outcome for outcome in self.outcomes if outcome.stage == stage)

    def with_outcome(self, changed: Outcome) -> Classification:
        return replace(self, outcomes=tuple(changed if old.stage == changed.stage else old for old in self.outcomes))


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

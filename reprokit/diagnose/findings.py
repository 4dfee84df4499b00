"""What the tests of a target's graphs and calls have shown so far, and the diagnosis that follows from it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from reprokit.model.blame import Blame, Inspection
from reprokit.model.case import Case
from reprokit.model.classification import Classification, Diagnosis, merged, precedence
from reprokit.model.outcome import Divergence, Kind
from reprokit.model.reasons import Check, Omission, Reason
from reprokit.model.rounding import Rounding
from reprokit.protocol.events import CallRef
from reprokit.report.ledger import Ledger

_MOST_CASES = 256  # of healthy tables, kept for --dump-graphs and render


@dataclass(frozen=True)
class Tested:
    position: Any  # sorts as the target ran or printed its graphs
    where: str
    table: Classification
    size: dict[str, int] | None = None  # of the call's graph, where the case is only one function of it


def site_of(position: Any) -> str:
    return position[0].where if isinstance(position, tuple) else f"graph {position}"


@dataclass
class Findings:
    tested: list[Tested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    cut_from: dict[str, Case] = field(default_factory=dict)  # by a case's digest, the graph that it is a part of
    causes: dict[Any, Blame] = field(default_factory=dict)  # by position, where no step of a compilation is at fault
    rounding: Rounding | None = None
    _amplified: dict[str, str] = field(default_factory=dict)  # by site
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, position: Any, where: str, table: Classification, size: dict[str, int] | None = None) -> None:
        size = size or (whole.measure() if (whole := self._whole_graph(table)) else None)
        rank = position[0].rank if isinstance(position, tuple) and isinstance(position[0], CallRef) else None
        outcomes = (
            replace(o, divergences=tuple(replace(d, where=where) for d in o.divergences)) for o in table.outcomes
        )
        table = replace(table, outcomes=tuple(outcomes)).on_rank(rank)
        if table.case and (table.case.is_snapshot or not (table.findings or len(self.tested) < _MOST_CASES)):
            table = replace(table, case=None)
        for outcome in (outcome for outcome in table.outcomes if outcome.sensitive):
            self.amplifies_rounding(site_of(position), where, outcome.stage, (outcome.message or "").partition(". ")[0])
        with self._lock:
            self.tested.append(Tested(position, where, table, size))

    def amplifies_rounding(self, site: str, where: str, stage: str, difference: str) -> None:
        text = f"in {where}, under {stage}, {difference}, but rounding alone moves it as far"
        self._amplified.setdefault(site, text)

    def _judge_amplified_sites(self) -> None:
        """Their results would hide a fault, so only the exact comparisons can pass them."""
        is_whole = not self.inspection.graphs_left_out
        for site, text in self._amplified.items():
            if is_whole and all(self.ledger.has_passed(site, check) for check in (Check.PASSES, Check.KERNELS)):
                self.note(f"the program amplifies rounding: {text}. Its passes and kernels are right in float64")
            else:
                advice = "so a fault would not be seen. Use better conditioned inputs, or give --rtol and --atol."
                self.ledger.omit(site, [Check.OUTPUTS], Omission(Reason.ROUNDING, f"{text}, {advice}"))

    def demote(self, position: Any, is_spared: Callable[[Divergence], bool]) -> None:
        """Make warnings of one call's findings that the program has turned out not to meet."""
        with self._lock:
            self.tested[:] = [
                replace(entry, table=entry.table.as_latent(is_spared)) if entry.position == position else entry
                for entry in self.tested
            ]

    def _whole_graph(self, table: Classification) -> Case | None:
        return self.cut_from.get(table.case.digest) if table.case else None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def first(self) -> Tested | None:
        """Return the entry with the verdict. Of those that tie, one with a case can become a repro."""

        def rank(entry: Tested) -> Any:
            assert entry.table.verdict
            return precedence(entry.table.verdict), entry.table.case is None, entry.position

        return min((entry for entry in list(self.tested) if entry.table.verdict), key=rank, default=None)

    @property
    def has_errors(self) -> bool:
        """Tell whether anything was found besides warnings, with which a target is still healthy."""
        return any(not found.is_warning for entry in list(self.tested) for found in entry.table.findings)

    @property
    def inspection(self) -> Inspection:
        return Inspection.total(entry.table.inspection for entry in list(self.tested))

    def blames_compiler(self, up_to: Any = None) -> bool:
        return any(e.table.blames_compiler and (up_to is None or e.position <= up_to) for e in list(self.tested))

    def shows_in(self, stage: str) -> bool:
        return any(d.stage == stage for entry in list(self.tested) for d in entry.table.findings)

    def shows(self, *kinds: Kind) -> bool:
        return any(d.kind in kinds for entry in list(self.tested) for d in entry.table.findings)

    def diagnosis(self, calls: int, graphs: int) -> Diagnosis:
        self._judge_amplified_sites()
        first, entries = self.first, sorted(self.tested, key=lambda entry: entry.position)
        tables = [entry.table for entry in sorted(entries, key=lambda entry: entry.table.case is None)]
        for entry in entries:
            for divergence in entry.table.findings:
                self.ledger.found(site_of(entry.position), divergence)
        return Diagnosis(
            first.table if first else merged(tables),
            first.where if first else None,
            calls,
            graphs,
            list(self.notes),
            first.size if first else None,
            [entry.table for entry in entries if entry is not first and entry.table.findings],
            [table.case for table in ([first.table] if first else tables) if table.case],
            ledger=self.ledger,
            rounding=self.rounding,
            tables=[entry.table for entry in entries],
            cause=self.causes.get(first.position) if first else None,
            whole_graph=self._whole_graph(first.table) if first else None,
        )

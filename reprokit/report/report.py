"""The result of a command, and its JSON form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import reprokit
from reprokit.model.blame import Blame
from reprokit.model.case import Case, Source
from reprokit.model.classification import Classification, Coverage, GraphAtFault, precedence
from reprokit.model.costs import CompileTime, Cost
from reprokit.model.error_table import ErrorTable
from reprokit.model.errors import CannotTest
from reprokit.model.graph import Location, Node
from reprokit.model.machine import Machine
from reprokit.model.outcome import COST, EAGER, FAKE, Divergence, FakeRun, Outcome, is_compiling
from reprokit.model.reasons import Check
from reprokit.model.rounding import Rounding
from reprokit.protocol.redaction import redact_all
from reprokit.report.ledger import Ledger
from reprokit.report.status import FAILED, PASSED, Entry, Site, status_of

SCHEMA = 1


@dataclass
class Reduction:
    before: dict[str, int]
    after: dict[str, int]
    queries: int
    graph_queries: int  # until the last op was gone
    repro: Path
    text: str = field(repr=False)
    timing: dict[str, float] = field(default_factory=dict)
    verified: bool = False
    complete: bool = False  # it reached a fixed point
    needs: tuple[str, ...] = ()
    irrelevant: tuple[str, ...] = ()
    rate: tuple[int, int] | None = None  # (failures, runs), for a failure that shows only sometimes
    has_recorded_values: bool = False
    private_values: tuple[str, ...] = ()  # the variables and options whose very values the failure needs
    kernel: Path | None = None
    other_failures: list[Divergence] = field(default_factory=list)
    output: str = field(default="", repr=False)  # what plain python printed
    environment: str = field(default="", repr=False)  # from torch's collect_env
    documents: tuple[str, ...] = ()  # the files for people beside the repro


@dataclass(frozen=True)
class Workaround:
    line: str  # to paste
    use: str  # where it goes, and what it was tested on


@dataclass(repr=False)
class Report:
    table: Classification | None = None
    where: str | None = None
    calls: int = 0
    graphs: int = 0
    other_findings: list[Divergence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    machine: Machine | None = None
    reduction: Reduction | None = None
    culprit: str | None = None  # the compiler's step at fault
    tested_workaround: Workaround | None = None
    graph_at_fault: GraphAtFault | None = None
    errors: ErrorTable | None = None
    seconds: float = 0.0
    error: str | None = None  # why the status is 125
    interrupted: bool = False
    coverage: Coverage | None = None
    sites: tuple[Site, ...] = ()
    remarks: list[str] = field(default_factory=list)  # the notes that say what was not tested
    blame: Blame | None = None
    rounding: Rounding | None = None
    costs: list[Cost] = field(default_factory=list)
    compile_times: list[CompileTime] = field(default_factory=list)
    fail_on: tuple[str, ...] = ()  # kinds of costs

    @property
    def verdict(self) -> Divergence | None:
        return self.table.located(verdict) if self.table and (verdict := self.table.verdict) else None

    @property
    def workaround(self) -> str | None:
        return self.tested_workaround.line if self.tested_workaround else None

    @property
    def status(self) -> str:
        """Return healthy, diverges, cannot_test or interrupted."""
        return status_of(self.sites, self.error, self.interrupted)

    @property
    def fails(self) -> bool:
        return status_of(self.sites) == "diverges"

    @property
    def failing_costs(self) -> list[Cost]:
        return [cost for cost in self.costs if cost.kind in self.fail_on and not cost.is_known]

    def accept_costs(self) -> None:
        """Make all costs known ones, as when they have gone into a baseline."""

        def accepted(entry: Entry) -> Entry:
            return (
                Entry(entry.check, PASSED, reason=None)
                if (entry.check, entry.result) == (Check.COSTS, FAILED)
                else entry
            )

        self.costs = [replace(cost, is_known=True) for cost in self.costs]
        self.sites = tuple(replace(site, checks=tuple(map(accepted, site.checks))) for site in self.sites)

    @property
    def diverges(self) -> bool:
        """Tell whether something else than a cost has failed."""
        return any(e.result == FAILED and e.check is not Check.COSTS for site in self.sites for e in site.checks)

    @property
    def stages(self) -> tuple[Outcome, ...]:
        """Return each stage's outcome. One that was skipped says why."""
        if self.table is None:
            return ()
        if not self.verdict:
            why = "there is nothing for it to compare"
        elif self.table.case is None:
            why = "the failure shows only in the program itself"
        else:
            why = f"not needed, since {self.verdict.stage} fails"
        return tuple(replace(o, message=o.message or why) if o.status == "skipped" else o for o in self.table.outcomes)

    @property
    def repro(self) -> Path | None:
        return self.reduction.repro if self.reduction else None

    @property
    def compared(self) -> bool:
        """False where fake tensors were only propagated."""
        return any(outcome.stage == EAGER and outcome.status != "skipped" for outcome in self.stages)

    def show(self) -> None:
        from reprokit.report import terminal

        terminal.show(self)

    def __repr__(self) -> str:
        """As the terminal shows it, for notebooks and assertions."""
        from reprokit.report import terminal

        return terminal.as_text(self)

    @property
    def findings(self) -> list[Divergence]:
        table = self.table
        own = [replace(table.located(d), where=d.where or self.where) for d in table.findings] if table else []
        found = sorted(
            (d for d in [*own, *self.other_findings] if d.stage != COST),
            key=lambda divergence: precedence(divergence)[:2],
        )
        return list({divergence.signature: divergence for divergence in reversed(found)}.values())[::-1]

    @property
    def likely_cause(self) -> Divergence | None:
        """A fake mismatch that is still there in the minified case."""
        if not (self.table and self.verdict and self.reduction) or not is_compiling(self.verdict.stage):
            return None
        return next((d for d in self.table.findings if d.stage == FAKE and FakeRun.OUTSIDE not in d.fake_run), None)

    @property
    def origins(self) -> list[tuple[str, Location]]:
        """The user's lines: of the ops that remain, or of the one that a failure points at."""
        case = self.table and self.table.case
        if not case or not self.verdict:
            return []
        if self.reduction:
            return _origins(case, None)
        if self.table and (nodes := self.table.blamed_nodes):
            return _by_location(nodes)
        return [] if self.verdict.line is None else _origins(case, self.verdict.line)

    def as_json(self) -> dict[str, Any]:
        verdict, outcomes = self.verdict, self.stages
        result: dict[str, Any] = {
            "schema": SCHEMA,
            "status": self.status,
            "sites": [site.as_json() for site in self.sites],
            "verdict": verdict and {**finding_as_json(verdict), "where": self.where},
            "stages": [
                {"stage": o.stage, "status": o.status, "kind": o.divergence and o.divergence.kind, "message": o.message}
                for o in outcomes
            ],
            "findings": list(map(finding_as_json, self.findings)),
            "source": [{"op": op, **asdict(location)} for op, location in self.origins],
            "blame": self.blame and self.blame.as_json(),
            "rounding": self.rounding and self.rounding.as_json(),
            "workaround": self.workaround,
            "workaround_use": self.tested_workaround and self.tested_workaround.use,
            "graph_at_fault": self.graph_at_fault and self.graph_at_fault.at_fault,
            "partitioners_differ": self.graph_at_fault and self.graph_at_fault.partitioners_differ,
            "errors_along_graph": self.errors and {"of": self.errors.of, "ops": list(map(asdict, self.errors.rows))},
            "costs": [cost.as_json() for cost in self.costs],
            "compile_times": [time.as_json() for time in self.compile_times],
            "notes": self.notes,
            "calls": self.calls,
            "graphs": self.graphs,
            "coverage": self.coverage and self.coverage.as_json(),
            "error": self.error,
            "reprokit": reprokit.__version__,
            "machine": self.machine and self.machine.as_json(),
            "seconds": round(self.seconds, 1),
        }
        if reduction := self.reduction:
            result |= {
                "before": reduction.before,
                "after": reduction.after,
                "queries": reduction.queries,
                "graph_queries": reduction.graph_queries,
                "timing": {name: round(seconds, 1) for name, seconds in reduction.timing.items()},
                "culprit": self.culprit,
                "verified": reduction.verified,
                "complete": reduction.complete,
                "repro": str(reduction.repro),
                "kernel": reduction.kernel and str(reduction.kernel),
                "needs": list(reduction.needs),
                "does_not_matter": list(reduction.irrelevant),
                "likely_cause": self.likely_cause and finding_as_json(self.likely_cause),
                "flaky": reduction.rate and {"failures": reduction.rate[0], "runs": reduction.rate[1]},
                "has_recorded_values": reduction.has_recorded_values,
                "private_values": list(reduction.private_values),
                "other_failures": list(map(finding_as_json, reduction.other_failures)),
            }
        return redact_all(result)


def untestable(message: str, ledger: Ledger) -> CannotTest:
    """Return the error for a target without a verdict, with the table of what did run."""
    return CannotTest(message, Report(error=message, sites=ledger.sites()))


def finding_as_json(divergence: Divergence) -> dict[str, Any]:
    return {
        "stage": divergence.stage,
        "kind": divergence.kind,
        "op": divergence.op,
        "message": divergence.message,
        "exception": divergence.exception or None,
        "phase": divergence.phase,
        "severity": "warning" if divergence.is_warning else "error",
        "where": divergence.where,
        "rank": divergence.rank,
        "inputs": list(divergence.inputs),
        "real": divergence.real,
        "fake": divergence.fake,
        "source": divergence.source and asdict(divergence.source),
    }


def _origins(case: Case, line: int | None) -> list[tuple[str, Location]]:
    program = case.program
    if isinstance(program, Source):
        body = program.body if line is None else "".join(program.body.splitlines()[line : line + 1])
        words = body.replace("return ", "")
        left = [origin for origin in program.origins if origin.code in body or (words and words in origin.code)]
        by_likeness = sorted(program.origins, key=lambda origin: -SequenceMatcher(None, origin.code, body).ratio())
        return [("", origin) for origin in left or by_likeness[:1]]
    return _by_location(program.all_nodes() if line is None else program.nodes[line : line + 1])


def _by_location(nodes: Iterable[Node]) -> list[tuple[str, Location]]:
    by_location: dict[Location, list[str]] = {}
    for node in sorted(nodes, key=lambda node: node.commonness):
        if node.location:
            by_location.setdefault(node.location, []).append(node.op)
    return [(", ".join(ops), location) for location, ops in by_location.items()]

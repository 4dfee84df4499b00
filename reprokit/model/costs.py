"""What compilation costs a program although its results are right."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reprokit.model.graph import Location
from reprokit.model.outcome import COST, Divergence, Kind

COUNTED = (Kind.GRAPH_BREAK, Kind.RECOMPILE)  # of whole calls
MEASURED = (Kind.COMPILE_TIME, Kind.SLOW, Kind.MEMORY)  # of graphs, as ratios
COST_KINDS = (*COUNTED, *MEASURED)
NOT_TRIED = "Not tried: "


@dataclass(frozen=True)
class Goal:
    """The cost that a case is measured for."""

    kind: Kind
    marker: str = ""  # text in the reason of the breaks or recompilations that count
    at_least: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", Kind(self.kind))  # stored formats hold the string


@dataclass(frozen=True)
class Cost:
    kind: Kind
    what: str  # tells it from other costs of its line, and holds no number that changes from run to run
    message: str
    at: Location | None
    count: int = 1
    hint: str = ""
    seconds: float = 0.0  # that it has cost, where that is known
    is_dire: bool = False  # the code runs uncompiled, or memory grows without end
    is_known: bool = False  # the baseline has it
    is_normal: bool = False  # nearly every program has it, and nothing need be done

    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts the worst first."""
        is_counted = self.kind not in (Kind.SLOW, Kind.MEMORY)
        return self.is_known, self.is_normal, not self.is_dire, is_counted, -self.seconds, -self.count

    def as_divergence(self) -> Divergence:
        return Divergence(COST, self.kind, self.message, gist=self.what, source=self.at)

    def as_json(self) -> dict[str, Any]:
        at = self.at
        return {
            "kind": self.kind,
            "message": self.message,
            "file": at and at.file,
            "line": at and at.line,
            "code": at and at.code,
            "count": self.count,
            "hint": self.hint,
            "known": self.is_known,
            "normal": self.is_normal,
        }


@dataclass(frozen=True)
class CompileTime:
    """The seconds that one graph took to compile in the program, by phase."""

    at: Location | None
    ops: int
    phases: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def as_json(self) -> dict[str, Any]:
        phases = {phase: round(seconds, 2) for phase, seconds in self.phases.items()}
        return {"file": self.at and self.at.file, "line": self.at and self.at.line, "ops": self.ops, "seconds": phases}


@dataclass(frozen=True)
class Measurement:
    value: float  # a count, or a ratio
    is_a_cost: bool
    text: str

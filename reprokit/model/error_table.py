"""The result of `--explain`: eager's and a stage's error against float64, op by op."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.model.graph import Location


@dataclass(frozen=True)
class Row:
    """One op's errors: the largest, relative to the largest exact value. For integers, the share that differs."""

    name: str
    op: str
    eager_error: float
    stage_error: float
    exceeds_rounding: bool
    source: Location | None


@dataclass(frozen=True)
class ErrorTable:
    stage: str
    of: str  # values, or gradients, whose rows run from the last op to the first
    rows: list[Row] = field(default_factory=list)
    note: str | None = None

    @property
    def first(self) -> Row | None:
        return next((row for row in self.rows if row.exceeds_rounding), None)

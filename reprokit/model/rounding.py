"""The answer to "bug or rounding?": how far eager and the compiled code are apart, and each from float64."""

from __future__ import annotations

from dataclasses import dataclass

from reprokit.model.graph import Location

_AS_NEAR = 1.1  # errors within this factor of each other name no side


def nearer_of(first: float, second: float, names: tuple[str, str]) -> str | None:
    return names[0] if second > _AS_NEAR * first else names[1] if first > _AS_NEAR * second else None


@dataclass(frozen=True)
class Errors:
    """Of one result."""

    difference: float  # the largest, between two elements
    # Against float64: in the norm, and the largest relative to the largest exact value.
    eager_error: float | None
    compiled_error: float | None
    largest_errors: tuple[float, float]
    exceeds_rounding: bool
    exceeds_tolerance: bool  # the user's, if there is one, else rounding
    tolerance: tuple[float, float]  # an rtol and an atol under which it passes
    smallest_fault: float  # the least by which all elements would have to be off, relative to their size, to fail those

    @property
    def nearer(self) -> str:
        return nearer_of(self.eager_error or 0, self.compiled_error or 0, ("eager", "compiled")) or "neither"


@dataclass(frozen=True)
class Start:
    """The first op whose result differs."""

    op: str
    source: Location | None
    why: str | None


@dataclass(frozen=True)
class Rounding:
    of: str
    errors: Errors
    start: Start | None = None
    settings: tuple[tuple[str, float], ...] = ()  # each line, with the difference that remains
    failed_assertion: str | None = None  # where the program's own assertion fails by it

    @property
    def answer(self) -> str:
        if not self.errors.difference:
            return "the compiled results are exactly eager's"
        what = "more than rounding" if self.errors.exceeds_rounding else "rounding, not a bug"
        return f"{self.of} differs from eager's by up to {self.errors.difference:.2g}. That is {what}."

    @property
    def against_float64(self) -> str:
        errors = self.errors
        if errors.eager_error is None:
            return "it cannot be run in float64"
        nearer = {"eager": "eager is", "compiled": "the compiled result is", "neither": "neither is"}[errors.nearer]
        return (
            f"eager is off by {errors.eager_error:.2g} and compiled by {errors.compiled_error:.2g}, so {nearer} nearer"
        )

    def as_json(self) -> dict[str, object]:
        errors, at = self.errors, self.start and self.start.source
        place = {name: at and getattr(at, name) for name in ("file", "line", "module")}
        tolerance = dict(zip(("rtol", "atol"), errors.tolerance, strict=True), smallest_fault=errors.smallest_fault)
        return {
            "of": self.of,
            "is_rounding": not errors.exceeds_rounding,
            "difference": errors.difference,
            "eager_error": errors.eager_error,
            "compiled_error": errors.compiled_error,
            "nearer": errors.nearer,
            "starts_at": self.start and {"op": self.start.op, **place, "why": self.start.why},
            "settings": [{"line": line, "difference": left} for line, left in self.settings],
            "tolerance": tolerance if self.has_a_tolerance else None,
        }

    @property
    def has_a_tolerance(self) -> bool:
        """Tell whether one lets this difference pass, and still leaves a fault to be seen."""
        return bool(self.errors.difference) and not self.errors.exceeds_rounding and self.errors.smallest_fault < 1

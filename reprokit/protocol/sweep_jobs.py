"""The jobs and events that a sweep's supervisor and workers exchange. Nothing here needs torch."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.model.case import Case
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import Divergence, same_failure
from reprokit.protocol.jobs import CaptureSetup, Job


@dataclass(frozen=True)
class SweepSetup:
    capture: CaptureSetup
    ops: str | None
    dtypes: tuple[str, ...]
    max_samples: int | None

    @property
    def device(self) -> str:
        return self.capture.options.device or "cpu"


@dataclass(frozen=True, order=True)
class Unit:
    operator: str
    dtype: str


@dataclass(frozen=True)
class SweepOperator(Job[None]):
    """Emit a Started and a Sampled for each sample."""

    setup: SweepSetup
    unit: Unit
    start: int  # the samples before it are done


@dataclass(frozen=True)
class ListUnits(Job[tuple[list[Unit], str]]):
    """Return the operators and dtypes to sweep, and the name of the last stage."""

    setup: SweepSetup


@dataclass(frozen=True)
class Started:
    number: int
    layout: str


@dataclass(frozen=True)
class Sampled:
    found: tuple[tuple[Divergence, Case | None], ...] = ()  # new on fake tensors, each with its op alone
    case: Case | None = None  # for the compiling stages
    skipped: str | None = None
    remarks: tuple[str, ...] = ()


class ContextLost(CannotTest):
    """Raised when a device-side assert has broken the CUDA context. The remaining samples need another worker."""


@dataclass(frozen=True)
class Found:
    divergence: Divergence
    layout: str
    case: Case | None


@dataclass
class Swept:
    unit: Unit
    tested: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # samples, by the reason
    found: list[Found] = field(default_factory=list)
    remarks: tuple[str, ...] = ()
    stages: list[str] = field(default_factory=list)  # that some sample reached

    def ran(self, stages: set[str]) -> None:
        self.stages = sorted({*self.stages, *stages})

    def skip(self, reason: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1

    def add(self, found: Found) -> None:
        if not any(same_failure(known.divergence, found.divergence) for known in self.found):
            self.found.append(found)

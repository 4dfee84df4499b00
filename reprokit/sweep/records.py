"""What the parts of a sweep tell each other. Nothing here needs torch."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.case import Case
from reprokit.errors import CannotTest
from reprokit.load.events import ScriptJob
from reprokit.outcome import Divergence


@dataclass(frozen=True)
class Survey:
    script: ScriptJob  # for its options and its store
    ops: str | None
    dtypes: tuple[str, ...]
    max_samples: int | None

    @property
    def device(self) -> str:
        return self.script.options.device or "cpu"


@dataclass(frozen=True, order=True)
class Unit:
    operator: str
    dtype: str


@dataclass(frozen=True)
class OperatorJob:
    survey: Survey
    unit: Unit
    start: int  # the samples before it are done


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
    """After a device-side assert, the remaining samples need another worker."""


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
        if all(known.divergence.signature != found.divergence.signature for known in self.found):
            self.found.append(found)

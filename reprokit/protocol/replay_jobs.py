"""Questions about calls that the user's program really made."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.model.case import Case
from reprokit.model.collectives import Turn
from reprokit.model.observation import Observation
from reprokit.model.outcome import Divergence
from reprokit.model.reasons import Omission
from reprokit.model.tensors import Tensor
from reprokit.protocol.jobs import CaseJob


@dataclass(frozen=True)
class RealResult:
    """What a call returned, with the gradients that it passed on from these cotangents."""

    seen: Observation
    cotangents: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Compared:
    divergences: tuple[Divergence, ...] = ()
    omission: Omission | None = None  # why the values could not be compared
    is_contended: bool = False  # there is evidence that something else wrote the inputs during the call
    has_gradients: bool = False  # real ones were compared
    excused: str | None = None  # says that an output is far off, where rounding alone moves it as far
    has_non_finite_inputs: bool = False
    backward_hooks: tuple[tuple[str, int], ...] = ()  # of the modules that it reaches. No result shows them.
    turns: tuple[Turn | None, ...] = ()  # that eager's collectives had in the real run, in eager's order
    makes_nan: bool = False  # eager does, from inputs without one
    call: int = 0


@dataclass(frozen=True)
class CompareWithEager(CaseJob[bool]):
    """Run each call of the case in eager, and emit how that compares with what it really gave."""

    results: tuple[RealResult, ...]


@dataclass(frozen=True)
class WriteOutCall(CaseJob[None]):
    """Run a snapshot's call in eager, and emit cases that a repro can hold."""

    template: Case


@dataclass(frozen=True)
class TapeCall(WriteOutCall):
    """Emit the number of each op before it runs, and then all ops as a graph."""

    stop_at: int = 0  # the op that is known not to return


class SourceOfCall(WriteOutCall):
    """For each call in turn, emit (index, is the whole call, case) for itself and each function that it enters."""


@dataclass(frozen=True)
class WriteScenario(WriteOutCall):
    """Emit all calls as one scenario, first a lean one and then one that leaves nothing out; or tracebacks."""

    contexts: tuple[tuple[str, ...], ...] = ()  # for each call, where its modes are not those of the last

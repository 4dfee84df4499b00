"""What the supervisor and the workers send each other. Nothing here needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from reprokit.observation import Observation
from reprokit.outcome import EAGER, Outcome, Signature
from reprokit.render import Runnable
from reprokit.store import Store

Around = tuple[str, Any]  # a context manager, as module:function, and its argument


@dataclass(frozen=True)
class StageJob:
    runnable: Runnable
    store: Store
    stage: str = EAGER
    compile_call: str = ""
    eager: Outcome = Outcome(EAGER, "ok")  # noqa: RUF009
    rtol: float | None = None
    atol: float | None = None
    only_kind: str | None = None  # the one kind that the caller cares about
    stop_at_build: int | None = None  # a compilation that gets this far is past the failure
    warm_first: bool = False
    fallback_kernels: bool = True
    around: Around | None = None
    precedes_aot_autograd: bool = False  # it is Dynamo alone, which the target does not use so
    alone: bool = False  # no other query runs beside it


@dataclass(frozen=True)
class Running:
    """A call has entered a phase, and the timeout runs. With no phase, it has ended."""

    call: int
    phase: str | None


@dataclass(frozen=True)
class IsolateJob:
    run: StageJob
    signature: Signature


@dataclass(frozen=True)
class TraceJob:
    run: StageJob
    inputs: tuple[str, ...]
    nodes: list[tuple[str, tuple[str, ...]]]  # each node's name and operands
    variables: dict[str, str]


@dataclass(frozen=True)
class RecordJob:
    run: StageJob
    call: int
    wanted: dict[int, list[str]]  # variables, by the line before which to record them
    prefix: str  # keeps storage labels apart from those that the case has


@dataclass(frozen=True)
class CallsJob:
    store: Store
    stage: str
    expected: Observation
    actual: Observation
    rtol: float | None
    atol: float | None
    gross_only: bool
    reruns: tuple[Observation, ...] = ()


@dataclass(frozen=True)
class ValueInfo:
    recordable: bool
    mutates: bool = False
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    holds_tensors: bool = True
    is_view: bool = False  # of one of its operands
    device: str = "cpu"
    requires_grad: bool = False


@dataclass(frozen=True)
class Machine:
    torch: str
    python: str
    system: str
    cpu: str
    cuda: str | None
    gpus: tuple[str, ...]
    free_gpu_bytes: int

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "free_gpu_bytes"}

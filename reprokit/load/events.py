"""What a running script tells the supervisor. Each is sent before the step that may never return."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from reprokit.case import Call, Case
from reprokit.execution.environment import Env
from reprokit.load.target import Target
from reprokit.observation import Observation
from reprokit.options import Options
from reprokit.outcome import Divergence
from reprokit.store import Store
from reprokit.tensors import Tensor


class Mode(Enum):
    """What stands in for torch.compile in a run of the script."""

    RECORD = "Dynamo, with a backend that records each graph and runs it eagerly"
    EAGER = "nothing"
    LIVE = "the real thing"
    SHAKEN = "nothing, but the chosen call rounds otherwise"
    TAPE = "nothing, and the ops of the chosen call are recorded"
    FRAMES = "nothing, and the functions that the chosen call enters are recorded"


@dataclass(frozen=True)
class ScriptJob:
    target: Target
    options: Options
    store: Store
    env: Env
    mode: Mode
    until: int | None = None  # pause before the call with this number; None: whenever there is enough to test
    skip: int = 0  # calls that an earlier start of this run has reported
    variant: int = 0  # SHAKEN: which way to round. TAPE: the op before which to stop, if not 0


@dataclass(frozen=True)
class CallStarted:
    backend: str
    inputs: str  # a digest
    where: str


@dataclass(frozen=True)
class CallEnded:
    result: Observation | Divergence | None  # None if it could not be observed
    graph_break: str | None = None  # the reason for its first


@dataclass(frozen=True)
class CallRefused:
    reason: str  # what it holds that cannot be tested in any way


@dataclass(frozen=True)
class GradientSeen:
    call: int
    path: str
    gradient: Tensor


@dataclass(frozen=True)
class GraphFound:
    graph: int
    case: Case | str  # with no calls yet, or why the graph is not supported


@dataclass(frozen=True)
class GraphCalled:
    graph: int
    values: Call


@dataclass(frozen=True)
class GraphReturned:
    graph: int
    mutated: frozenset[str]
    differentiable: frozenset[int]


@dataclass(frozen=True)
class BackwardReached:
    graph: int
    output: int


@dataclass(frozen=True)
class CaseFound:
    case: Case | str


@dataclass(frozen=True)
class OpReached:
    count: int


@dataclass(frozen=True)
class GpusChosen:
    visible: str  # what the script set CUDA_VISIBLE_DEVICES to


@dataclass(frozen=True)
class FileOpened:
    path: Path


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Paused:
    heavy: bool  # it holds too much memory to wait beside other runs


@dataclass(frozen=True)
class EnvChanged:
    env: Env


@dataclass(frozen=True)
class Ended:
    failure: Divergence | None = None
    where: str = ""

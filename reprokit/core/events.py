"""What a running script tells the supervisor. Each is sent before the step that may never return."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from reprokit.core.case import Call, Case
from reprokit.core.environment import Env
from reprokit.core.observation import Observation
from reprokit.core.outcome import Divergence
from reprokit.core.tensors import Tensor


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

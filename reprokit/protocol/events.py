"""What an observed program tells the supervisor. Each event is posted before the step that may never return."""

from __future__ import annotations

from dataclasses import dataclass, field

from reprokit.model.case import Call, Case, Statement
from reprokit.model.collectives import Collective, Exchange, Turn, World
from reprokit.model.graph import Location
from reprokit.model.guards import FailedGuard
from reprokit.model.observation import Observation, RngState, Snapshot
from reprokit.model.outcome import Divergence
from reprokit.model.reasons import Reason
from reprokit.model.tensors import Tensor


@dataclass(frozen=True, order=True)
class CallRef:
    """One call of a compiled function. Calls sort by their start, on a clock that all processes share."""

    started: float
    process: int
    number: int  # within its process, from 0
    where: str
    rank: int | None = None

    @property
    def key(self) -> tuple[int, int]:
        return self.process, self.number

    def __str__(self) -> str:
        return f"call {self.number + 1}{'' if self.rank is None else f' of rank {self.rank}'}, at {self.where}"


@dataclass(frozen=True)
class SiteFound:
    """A line makes its first compiled call."""

    call: CallRef
    file: str
    line: int | None  # None where reprokit calls a model itself
    entry: str
    counter: int | None  # the place of its number of calls among the process's counts


# Whole calls


@dataclass(frozen=True)
class CallStarted:
    call: CallRef
    function: str  # the same for every call of one compiled function or module class
    template: Case | str  # its settings and carried code, or why there are none
    snapshot: Snapshot | str  # or why there is none
    world: World | None = None  # the process group that it ran in


@dataclass(frozen=True)
class CallEnded:
    call: CallRef
    result: Observation | Divergence | None  # None if it was not observed
    compiled: bool  # Dynamo traced a frame, or the call was an export
    graphs: int  # how many it ran
    graph_break: str | None  # the reason for its first
    suppresses_errors: bool  # where Dynamo fails, the call runs uncompiled
    torch_layer: str | None  # the layer of torch's own whose `.compile()` was called
    graph_ids: frozenset[int] = frozenset()  # of those that it ran


@dataclass(frozen=True)
class CallRefused:
    call: CallRef
    reason: str  # what it holds that cannot be tested in any way


# Graphs


@dataclass(frozen=True)
class GraphFound:
    graph: int
    call: CallRef
    template: Case | str  # a case without calls, or why the graph is not supported
    runs_backend: bool  # False where the options leave the program's own backend out
    ddp_bucket_bytes: int | None = None
    is_direct: bool = False  # the program handed it to Inductor itself, and may never call it


@dataclass(frozen=True)
class CodeGenerated:
    """Inductor's code for a forward or backward graph. A stored recording has none, since it is for one machine."""

    graph: int
    signature: str
    code: bytes
    text: tuple[tuple[str, str], ...] = ()  # as a CacheHit has it, in a run that is to be compared with one


@dataclass(frozen=True)
class SettingLeftOut:
    """Cases lack one of the compiler's settings, so what a worker compiles is another program."""

    text: str


@dataclass(frozen=True)
class CacheHit:
    """Compiled code came from one of torch's caches."""

    call: CallRef | None  # None in a backward pass
    cache: str
    key: str
    code: tuple[tuple[str, str], ...] = ()  # the text of the forward and of the backward graph


@dataclass(frozen=True)
class GraphCalled:
    """A graph's inputs. Those of its first call are posted before the backend sees the graph."""

    graph: int
    index: int  # among the calls of this graph
    call: CallRef
    order: int  # among the graphs of that call, from 1
    values: Call
    exact: bool  # False if they were taken after the call, which may have changed them
    setup: tuple[Statement, ...] | None = None  # if what its custom ops read has changed since the compilation


@dataclass(frozen=True)
class GraphReturned:
    graph: int
    index: int
    result: Observation | Divergence | None
    rng: RngState = ()
    mutated: frozenset[str] = frozenset()
    differentiable: frozenset[int] = frozenset()
    turned_non_finite: bool = False
    exchanges: tuple[Exchange, ...] = ()


@dataclass(frozen=True)
class Issued:
    """One of a graph's first calls is about to start a collective."""

    graph: int
    index: int
    phase: str
    collective: Collective
    turn: Turn | None


@dataclass(frozen=True)
class GraphAbandoned:
    """Dynamo starts the frame again, or a checkpoint has recomputed enough: the call ends without a result."""

    graph: int
    index: int


@dataclass(frozen=True)
class BackwardStarted:
    graph: int
    index: int


@dataclass(frozen=True)
class BackwardEnded:
    graph: int
    index: int
    cotangents: dict[int, Tensor]  # by output
    gradients: dict[str, Tensor]  # by path; empty where they cannot be told from the rest of the backward pass
    retained: frozenset[int] = frozenset()  # outputs whose own gradient the program reads
    exchanges: tuple[Exchange, ...] = ()
    is_disturbed: bool = False  # the program has done something to it that no replay does


@dataclass(frozen=True)
class BackwardSeen:
    """The program makes its first backward pass of this sort after a compiled call."""

    is_compiled: bool = False  # by compiled autograd, which runs no hook that could tell the outputs it reaches


@dataclass(frozen=True)
class BackwardFailed:
    failure: Divergence
    where: str


@dataclass(frozen=True)
class OutputReached:
    """A backward pass has come through this output, in a call that was not recorded."""

    graph: int
    position: int


@dataclass(frozen=True)
class OutputReused:
    """A call has returned memory that the program still holds as the result of an earlier one."""

    graph: int
    call: CallRef


@dataclass(frozen=True)
class TurnedNonFinite:
    """A graph on a GPU has given its first NaN or infinity in a call that was not recorded."""

    call: CallRef


# Costs


@dataclass(frozen=True)
class GraphBroke:
    call: CallRef
    text: str  # Dynamo's, with its explanation and hints
    innermost: Location | None
    at: Location | None  # the user's own line that leads there
    skipped: str | None = None  # the function that Dynamo compiles nothing of for it


@dataclass(frozen=True)
class Recompiled:
    call: CallRef
    function: str
    guard: FailedGuard
    is_past_limit: bool = False
    seconds: float = 0.0


@dataclass(frozen=True)
class PhasesTimed:
    graph: int
    seconds: dict[str, float]


@dataclass(frozen=True)
class CudaGraphsSkipped:
    text: str
    at: Location | None


# The program


@dataclass(frozen=True)
class Surroundings:
    """What output must not give away. No recording stores this event."""

    values: dict[str, str] = field(repr=False)  # of variables and arguments, each with its origin
    sources: tuple[str, ...]  # the files of the user's own modules


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class NotRecorded:
    call: CallRef | None
    reason: str
    code: str = Reason.NOT_RECORDED


@dataclass(frozen=True)
class MachineProblem:
    """An error of the program's that speaks of the machine, such as memory that ran out."""

    message: str


@dataclass(frozen=True)
class GaveUp:
    message: str  # why nothing can be tested


@dataclass(frozen=True)
class GpusChosen:
    visible: str  # what the program set CUDA_VISIBLE_DEVICES to


@dataclass(frozen=True)
class Stopped:
    """The program has made the calls that were wanted, and waits to be ended."""


@dataclass(frozen=True)
class ScriptFailed:
    failure: Divergence
    where: str

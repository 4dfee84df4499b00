"""What the supervisor asks of workers. Each job is a typed value, so mypy checks both its sender and its handler."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from reprokit.model.case import Case, Statement
from reprokit.model.collectives import Exchange
from reprokit.model.costs import Measurement
from reprokit.model.graph import Location
from reprokit.model.header import ReproHeader
from reprokit.model.machine import Machine
from reprokit.model.observation import Observation, ValueInfo
from reprokit.model.options import Options
from reprokit.model.outcome import EAGER, Divergence, Kind, Outcome, Signature
from reprokit.model.rounding import Errors
from reprokit.model.tensors import Recorded
from reprokit.model.torch_tables import Signatures
from reprokit.protocol.confinement import Confinement
from reprokit.protocol.runnable import Runnable
from reprokit.protocol.store import Store

if TYPE_CHECKING:
    from typing_extensions import Self

Result = TypeVar("Result")
Code = tuple[tuple[str, bytes], ...]  # what Inductor generated in the program, by the signature of each graph


class Job(Generic[Result]):
    """A request whose answer is a `Result`. A worker's module claims one with `@TheJob.handler`."""

    handlers: ClassVar[dict[type, Callable[[Any], Any]]] = {}

    @classmethod
    def handler(cls, function: Callable[[Self], Result]) -> Callable[[Self], Result]:
        Job.handlers[cls] = function
        return function

    def perform(self) -> Result:
        return Job.handlers[type(self)](self)


@dataclass(frozen=True)
class Running:
    """An event: a call has entered a phase, and the timeout runs. With no phase, the call has ended."""

    call: int
    phase: str | None
    is_judging: bool = False  # reprokit runs the case in its own ways, so a crash is not the stage's


class Inspecting(Enum):
    """Events around the exact comparisons. A crash between the last two is not the compiler's."""

    TAPS = "taps"  # kernels run, and their buffers are copied
    BEGINS = "begins"
    ENDS = "ends"


# The life of a worker


@dataclass(frozen=True)
class Fork(Job[None]):
    """Fork a new worker, whose sockets and output follow on the connection."""

    environment: dict[str, str]


class Preload(Job[bool]):
    """Import torch and every handler, and tell whether there is a GPU."""


@dataclass(frozen=True)
class Confine(Job[None]):
    """The first job of a worker that is to run cases."""

    confinement: Confinement
    by_kernel: bool  # else there are only the private copies


@dataclass(frozen=True)
class WarmUp(Job[None]):
    device: str


@dataclass(frozen=True)
class RunProcess(Job[int]):
    """Run a command, by the shell if it is a string, and give its exit status."""

    command: tuple[str, ...] | str
    cwd: Path
    environment: dict[str, str] | None = None


@dataclass(frozen=True)
class RunAsMain(Job[int]):
    """Run a repro inside the worker, which saves importing torch, and give its exit status."""

    script: Path
    environment: dict[str, str]


@dataclass(frozen=True)
class BecomeProgram(Job[None]):
    """Replace the worker with the user's program. It emits its process id first, and answers only if that fails."""

    command: tuple[str, ...]
    cwd: Path
    environment: dict[str, str]
    confinement: Confinement | None = None


# Questions about the machine and the store


@dataclass(frozen=True)
class DescribeMachine(Job[Machine]):
    with_gpus: bool


class DescribeTables(Job[Signatures]):
    """Tell what the compiler's tables of operators hold in a process that has not patched them."""


class DescribeDefaults(Job[frozenset[Statement]]):
    """Give the global state that a new process, and so a repro, starts with."""


@dataclass(frozen=True)
class DescribeConfig(Job[dict[str, object]]):
    """Give the default of each of these settings that this torch has, if that is a plain constant."""

    keys: tuple[str, ...]


class CollectEnv(Job[str]):
    """Give what `python -m torch.utils.collect_env` prints."""


@dataclass(frozen=True)
class SaveData(Job[None]):
    store: Store
    names: list[str]
    path: Path


@dataclass(frozen=True)
class ScaleData(Job[list[Recorded]]):
    store: Store
    entries: list[tuple[Recorded, str]]  # each with its dtype
    factor: float


@dataclass(frozen=True)
class CastData(Job[list[Recorded]]):
    """Give the values in float32."""

    store: Store
    entries: list[tuple[Recorded, str]]  # each with its dtype


@dataclass(frozen=True)
class CaptureSetup:
    """What it takes to turn live objects into cases."""

    options: Options
    store: Store
    cwd: Path
    repro: ReproHeader | None = None  # if the target is one


# Changes to the compiler for one run of a stage


class CompilerChange(Job[AbstractContextManager[None]]):
    pass


@dataclass(frozen=True)
class LogGraphs(CompilerChange):
    folder: Path


class AotChange(Enum):
    UNCOMPILED_BACKWARD = "uncompiled backward"
    OTHER_PARTITIONER = "other partitioner"


@dataclass(frozen=True)
class ChangeAotAutograd(CompilerChange):
    """Emits its change whenever a backend uses AOTAutograd."""

    change: AotChange


@dataclass(frozen=True)
class CompilerStep:
    """A pass, a pattern, a decomposition or a lowering."""

    subsystem: str
    item: str
    inside: str | None = None  # for a pattern, the pass that applies it

    def __str__(self) -> str:
        return f"{self.subsystem}: {self.item}"


@dataclass(frozen=True)
class SkipSteps(CompilerChange):
    """Emits each step that the compiler comes to."""

    steps: frozenset[CompilerStep]


# Questions about a case


@dataclass(frozen=True)
class StageRun:
    """A rendered case, and how one stage is to run it."""

    runnable: Runnable
    store: Store
    stage: str = EAGER
    compile_call: str = ""
    eager: Outcome = Outcome(EAGER, "ok")  # noqa: RUF009
    rtol: float | None = None
    atol: float | None = None
    only_kind: Kind | None = None  # the one kind that the caller cares about
    stop_at_build: int | None = None  # a compilation that gets this far is past the failure
    warm_first: bool = False
    fallback_kernels: bool = True
    change: CompilerChange | None = None
    uncompiled: Location | None = None  # the `def` of a snapshot's function that the compiler is kept out of
    precedes_aot_autograd: bool = False  # it is Dynamo alone, which the target does not use so
    alone: bool = False  # no other query runs beside it
    free_gpu_bytes: int = 0  # while no query runs
    exact: bool = False  # compare graphs in float64, and kernels with their ops
    code: Code = ()
    has_real_results: bool = False  # of these calls, which are compared with eager apart
    without_kernels: bool = False  # Inductor's graphs are interpreted. With `exact`, only they are compared.
    recomputes: bool = False  # it has run out of memory, so eager keeps only some of its activations
    exchanges: tuple[tuple[Exchange, ...], ...] = ()  # for each call, its real collectives; else peers are simulated


@dataclass(frozen=True)
class CaseJob(Job[Result]):
    run: StageRun


class RunEager(CaseJob[Outcome]):
    pass


class RunFake(CaseJob[Outcome]):
    pass


class RunCompiled(CaseJob[Outcome]):
    pass


class FindNonFinite(CaseJob[Outcome]):
    pass


class AskPredicate(CaseJob[Outcome]):
    pass


@dataclass(frozen=True)
class MeasureCost(CaseJob[Measurement]):
    source: str  # it defines `measure`
    setting: str = ""  # a statement to run first
    on_arguments: str = ""  # a statement to run before each call of a snapshot


class PropagateFakes(CaseJob[Outcome]):
    """Run on fake tensors alone, for a device that is not there."""


@dataclass(frozen=True)
class Function:
    name: str
    definition: Location
    module: str = ""  # these two only for a function of an installed package
    import_path: str = ""


@dataclass(frozen=True)
class FindFunction(CaseJob[Function | None]):
    """Give the function of a snapshot that holds this line, unless it is the compiled one."""

    location: Location


class FailsOnFakes(CaseJob[bool]):
    """Tell whether the program raises whatever its values are."""


@dataclass(frozen=True)
class IsolateFake(CaseJob[Case | None]):
    """Give the one op with this fake mismatch, and its recorded arguments, as a case."""

    signature: Signature


@dataclass(frozen=True)
class LowerToAten(CaseJob[list[Case]]):
    """Give the ATen forward graph, and the backward one if the case has a backward pass."""

    case: Case
    decompose: bool


@dataclass(frozen=True)
class MeasureErrors(CaseJob[dict[str, Errors]]):
    """Measure each result of these kinds, by its path. With `only_difference`, nothing runs in float64."""

    kinds: tuple[Kind, ...]
    aligned_rng: bool
    only_difference: bool = False


@dataclass(frozen=True)
class Reference:
    """What a call has given on the other side of --against."""

    seen: Observation
    inputs: str  # a digest of its arguments


@dataclass(frozen=True)
class MakeReference(CaseJob[list[Reference]]):
    """Run each call under the stage, and keep its results in `into`."""

    into: Store


@dataclass(frozen=True)
class CompareWithReference(CaseJob[Outcome]):
    """Compare eager here with what the stage has given on the other side, whose results are in `kept_in`."""

    references: tuple[Reference, ...]
    kept_in: Store
    sides: tuple[str, str]  # this one and the other, each as in "with torch 2.13.0"


@dataclass(frozen=True)
class ExtractKernel(CaseJob[str | None]):
    """Give the text of kernel.py, if a generated kernel differs from its own ops."""

    failure: Divergence


@dataclass(frozen=True)
class LaunchesAreValid(CaseJob[bool]):
    """Tell whether the user's Triton kernels keep within their tensors, and fill what the case returns."""

    reach: int  # how many bytes beyond a tensor a wrong launch may get


@dataclass(frozen=True)
class DescribeValues(CaseJob[None]):
    """Emit a ValueDescribed for each input and node. One at a time, since the next op may crash."""

    inputs: tuple[str, ...]
    nodes: list[tuple[str, tuple[str, ...]]]  # each node's name and operands
    variables: dict[str, str]


@dataclass(frozen=True)
class ValueDescribed:
    name: str
    info: ValueInfo


@dataclass(frozen=True)
class RecordValues(CaseJob[dict[str, Any]]):
    """Give the wanted variables as they are before their lines run. Those that cannot be had are left out."""

    call: int
    wanted: dict[int, list[str]]  # variables, by the line before which to record them
    prefix: str  # keeps storage labels apart from those that the case has

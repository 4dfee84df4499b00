"""What a stage did with a case, and what makes two failures the same one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from enum import Enum

from reprokit.model.blame import Inspection
from reprokit.model.collectives import Collective
from reprokit.model.graph import Location

EAGER, FAKE, DYNAMO, INDUCTOR = "eager", "fake", "dynamo", "inductor"
BUILTIN_STAGES = (DYNAMO, "aot_eager", "aot_eager_decomp_partition", INDUCTOR)
EXPORT, AOTI = EXPORTING = ("export", "aoti")
NAN, PREDICATE = JUDGING = ("nan", "predicate")  # these test an eager run, in place of the ladder
COST = "cost"  # measures a case, in place of the ladder
OTHER_NUMBERS = "draws other random numbers than eager; what depends on them was not compared"
ON_PURPOSE = "is_compiling"  # the gist of a difference that the code itself asks for
FROZEN = "frozen random numbers"  # the gist of a result that no seed changes
STUCK = "stuck generator"  # the gist of random numbers that every call draws again
PYTHON_STATE = "Python state"  # the gist of a difference in objects, containers and variables
FROZEN_SEEDS = 24
NO_SITE = "-"  # the site of an error that its gist tells from all others
STRIDES = "strides"  # the sort of warning that --ignore takes
MEAN_MAGNITUDE = ".double().abs().nan_to_num(0, 0, 0).mean()"  # a probe ends so to see a bias

# A corrupt heap ends in any of these, by chance.
_MEMORY_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS")


class Kind(str, Enum):
    """How a stage diverges. It is a string too, as in reports and in the Python API."""

    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"
    MISSING_ERROR = "missing_error"
    METADATA = "metadata"
    VALUES = "values"
    MUTATION = "mutation"
    ALIASING = "aliasing"
    GRADIENTS = "gradients"
    # Of the stage COST.
    GRAPH_BREAK = "graph_break"
    RECOMPILE = "recompile"
    COMPILE_TIME = "compile_time"
    SLOW = "slow"
    MEMORY = "memory"

    __str__ = str.__str__
    __repr__ = str.__repr__


NUMERIC_KINDS = (Kind.VALUES, Kind.MUTATION, Kind.GRADIENTS)


class Across(Enum):
    """What differs between two runs whose failures are compared."""

    CASES = "the case, under the same compiler"
    PROGRAMS = "the program is written in another way, or stops at an earlier stage of the same compiler"
    COMPILERS = "the compiler too: its commit, its version, its passes or the level at which it gets the program"


class FakeRun(Enum):
    """What a repro must do to see a fake mismatch."""

    SYMBOLIC = "give the inputs symbolic sizes"
    UNBACKED = "allow sizes that depend on data"
    NO_FALLBACK = "forbid fallback kernels"
    GUARDS = "look at the guards"
    SCHEMA = "check the schema on real tensors"
    OUTSIDE = "not enter the mode"


@dataclass(frozen=True)
class Signature:
    """All of a failure that stays the same while its case shrinks."""

    stage: str
    kind: Kind
    exception: str
    frame: str
    gist: str
    site: str = ""


@dataclass(frozen=True)
class Probe:
    """The expression, over `args` and `outputs`, by which a repro sees a difference."""

    expression: str
    tolerance: tuple[float, float] | None = None  # (rtol, atol); None compares with ==
    expected: str | None = None  # the other side's value as source, which takes the place of eager's


@dataclass(frozen=True)
class Divergence:
    stage: str
    kind: Kind
    message: str
    call: int = 0
    phase: str = "forward"
    exception: str = ""  # the root exception's type, or the signal
    frame: str = ""  # where the root exception was raised
    gist: str = ""  # what stays the same while the case shrinks
    marker: str = ""  # text by which a repro knows this exception from others
    detail: str = ""  # the exception's whole text
    op: str | None = field(default=None, compare=False)
    line: int | None = None  # the statement of `forward` that the failure points at
    probe: Probe | None = None
    severity: float = field(default=0.0, compare=False)  # the error over what rounding explains
    aligned_rng: bool = False  # seen with Inductor drawing eager's random numbers
    fake_run: tuple[FakeRun, ...] = ()
    inputs: tuple[str, ...] = ()  # the layouts of the op's tensors
    real: str | None = None  # the field that differs, on real and on fake tensors
    fake: str | None = None
    source: Location | None = field(default=None, compare=False)  # the user's line
    builds: int | None = None  # kernel modules that Inductor had loaded when it raised while compiling
    site: str = ""  # what tells it from other exceptions with the same gist
    raising_line: str = ""  # by which a repro knows an exception that has no message
    where: str | None = field(default=None, compare=False)  # the call or the printed graph
    rank: int | None = field(default=None, compare=False)
    is_latent: bool = field(default=False, compare=False)  # the program's run does not meet it, or catches it
    expects_non_finite: bool = field(default=False, compare=False)  # eager has NaN or inf where it differs most

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", Kind(self.kind))  # stored formats hold the string

    def __str__(self) -> str:
        return f"{self.label}: {self.message}"

    @property
    def signature(self) -> Signature:
        exception = "memory error" if self.exception in _MEMORY_SIGNALS else self.exception
        return Signature(self.stage, self.kind, exception, self.frame, self.gist, self.site)

    @property
    def label(self) -> str:
        return f"{self.stage}/{self.kind}"

    @property
    def is_warning(self) -> bool:
        """Tell whether it leaves the results of the program's own run as they should be."""
        return self.is_about_strides or self.is_latent or self.stage == FAKE

    @property
    def is_between_sides(self) -> bool:
        """Tell whether it is a difference from the results of another Python or device."""
        return self.probe is not None and self.probe.expected is not None

    @property
    def is_about_strides(self) -> bool:
        return self.kind is Kind.METADATA and self.gist.rpartition(" ")[2] == "stride"

    @property
    def renderable(self) -> bool:
        """Whether a repro has a way to see it. A fake mismatch inside a graph may not reach the outputs."""
        return (
            self.kind in (Kind.CRASH, Kind.TIMEOUT)
            or self.stage in (PREDICATE, COST)
            or bool(self.probe or self.marker)
        )

    def matches(self, pattern: str | None) -> bool:
        return pattern is None or re.search(pattern, f"{self.message}\n{self.detail}") is not None


def same_failure(first: Divergence, second: Divergence, across: Across = Across.CASES) -> bool:
    """Tell whether two divergences are the same failure. Everything that pins, groups or expects one asks here."""
    return _identity(first, across) == _identity(second, across)


def _identity(failure: Divergence, across: Across) -> Signature:
    if across is Across.CASES:
        return failure.signature
    if across is Across.PROGRAMS and failure.kind is Kind.ERROR:
        return replace(failure.signature, frame="", gist=failure.gist if failure.exception == "Unsupported" else "")
    # Under another compiler, frames and wording move, and a crash may die of another signal.
    return Signature(failure.stage, failure.kind, "" if failure.kind is Kind.CRASH else failure.exception, "", "")


@dataclass(frozen=True)
class Outcome:
    """`status` is ok, diverged, unsupported or skipped. The first of `divergences` has precedence."""

    stage: str
    status: str
    divergences: tuple[Divergence, ...] = ()
    message: str | None = None
    seconds: float = 0.0
    sensitive: bool = False  # an output is far from eager's, and rounding alone moves it as far
    uses_rng: bool = False
    backward_is_seen: bool = False  # the program has hooks or retained gradients that look into it
    non_finite: int = 0  # elements of eager's outputs and gradients
    inspection: Inspection | None = None
    collectives: tuple[Collective, ...] = ()  # that eager issues in the first call
    ran_programs_code: bool = False  # Inductor's, as it was generated there
    gpu_bytes: int = 0  # eager's peak
    graph_break: str | None = None  # why Dynamo has left some of the case uncompiled

    @classmethod
    def diverged(cls, *divergences: Divergence, seconds: float = 0.0) -> Outcome:
        return cls(divergences[0].stage, "diverged", divergences, divergences[0].message, seconds)

    @property
    def divergence(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None

    @property
    def has_suspects(self) -> bool:
        return bool(self.inspection and self.inspection.suspects)


def is_as_grave(found: Divergence, failure: Divergence) -> bool:
    """Other strides count against a run only if the failure is about strides too."""
    return failure.is_about_strides or not found.is_about_strides


def ladder(backend: str) -> tuple[str, ...]:
    """The stages up to the target's backend."""
    if backend in EXPORTING:
        return (EAGER, FAKE, *EXPORTING[: EXPORTING.index(backend) + 1])
    if backend in BUILTIN_STAGES:
        return (EAGER, FAKE, *BUILTIN_STAGES[: BUILTIN_STAGES.index(backend) + 1])
    return (EAGER, FAKE, *BUILTIN_STAGES[:-1], backend)


def is_compiling(stage: str) -> bool:
    return stage not in (EAGER, FAKE, *JUDGING)


def uses_dynamo(stage: str) -> bool:
    return is_compiling(stage) and stage not in (*EXPORTING, COST)


def stage_of_backend(name: str) -> str:
    return DYNAMO if name == "eager" else name


_NOISE = [
    (r"(?:[\w.~-]*/)+[\w.+-]+", "PATH"),
    (r"0x[0-9a-fA-F]+", "N"),
    (r"\b[lLgG]_\w+_\b", "NAME"),  # Dynamo's inputs
    (r"(?<=\w)(?:_\d+)+\b", ""),  # tanh_7 is plain tanh once the other six are gone
    (r"\b(?:cuda|cpu)(?::\d+)?\b", "DEVICE"),
    (r"\b(?:torch\.)?(?:b?float|u?int|complex)\d+\b", "DTYPE"),
    (r"\b[A-Za-z_]\w*?\d\w*", "NAME"),  # buf3, s27, arg0_1, tmp_acc0
    (r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|\b(?:inf|nan)\b", "N"),
    (r"[(\[](?:[Nx*+/,\s-]|NAME)*[)\]]", "(N)"),
    (r"N(?:[x,]\s*N)+", "N"),
]


def gist(message: str) -> str:
    """The message without buffer names, symbols, sizes and paths."""
    # A printed tensor or IR node runs on with details of its own, so the gist ends where one starts.
    text = re.split(r"\b(?:FakeTensor|FunctionalTensor|tensor|TensorBox|StorageBox)\(", message)[0]
    for pattern, replacement in _NOISE:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())[:200]


_TELLING = re.compile(
    r"(?i:\b(?:code|status|errno|error|rule|check|assertion|case)\b[ :=#(]{1,3}\d+)|\b[A-Z]{1,4}-?\d{3,}\b"
    r"|\b[A-Za-z_]+[123]d(?![a-z0-9])|\b(?:log(?:2|10|1p)|exp(?:2|m1)|atan2)\b"
)


def telling_digits(message: str) -> list[str]:
    """Return the words whose digits are no sizes, but name something: an error's code, or conv2d beside conv3d."""
    return sorted(set(_TELLING.findall(message)))


def marker(message: str) -> str:
    """The longest stretch of the message that no size, name or path can change."""
    stretches = re.split(r"\S*[\d/]\S*|[^ -~]", message)
    return max((stretch.strip() for stretch in stretches), key=len)[:60].strip()

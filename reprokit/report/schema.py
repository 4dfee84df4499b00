"""What --json prints, as types. `make schema` writes schema.json from them, and the tests hold all output to that."""

from typing import Literal, TypedDict

from reprokit.model.error_table import Row
from reprokit.model.graph import Location
from reprokit.model.outcome import Kind
from reprokit.report.status import Site

Status = Literal["healthy", "diverges", "cannot_test", "interrupted"]
Phase = Literal["forward", "backward"]


class Finding(TypedDict):
    """How a stage differs from eager. A warning leaves the results of the program's own run as they should be.

    `op` and `source` are null until a step of the compiler is blamed or the graph is minified.
    """

    stage: str
    kind: Kind
    op: str | None
    message: str
    exception: str | None
    phase: Phase
    severity: Literal["error", "warning"]
    where: str | None
    rank: int | None
    inputs: list[str]
    real: str | None
    fake: str | None
    source: Location | None


class Stage(TypedDict):
    stage: str
    status: Literal["ok", "diverged", "unsupported", "skipped"]
    kind: Kind | None
    message: str | None


class Source(TypedDict):
    op: str
    file: str
    line: int
    code: str
    module: str | None


class _BlameDetails(TypedDict, total=False):
    diff: str
    place: str


class Blame(_BlameDetails):
    level: Literal["pass", "decomposition", "lowering", "kernel", "cache", "guard"]
    name: str
    ops: list[str]


class RoundingStart(TypedDict):
    op: str
    file: str | None
    line: int | None
    module: str | None
    why: str | None


class TriedSetting(TypedDict):
    line: str
    difference: float


class Tolerance(TypedDict):
    rtol: float
    atol: float
    smallest_fault: float


class Rounding(TypedDict):
    of: str
    is_rounding: bool
    difference: float
    eager_error: float
    compiled_error: float
    nearer: Literal["eager", "compiled", "neither"]
    starts_at: RoundingStart | None
    settings: list[TriedSetting]
    tolerance: Tolerance | None


class ErrorsAlongGraph(TypedDict):
    of: str
    ops: list[Row]


class Cost(TypedDict):
    kind: Kind
    message: str
    file: str | None
    line: int | None
    code: str | None
    count: int
    hint: str
    known: bool
    normal: bool


class CompileTime(TypedDict):
    file: str | None
    line: int | None
    ops: int
    seconds: dict[str, float]


class CallsLeftOut(TypedDict):
    reason: str
    calls: int


class LeftOut(TypedDict):
    reason: str
    count: int


class Counts(TypedDict):
    compared: int
    not_compared: list[LeftOut]


class Coverage(TypedDict):
    calls: int
    compared: int
    not_compared: list[CallsLeftOut]
    graphs_in_float64: Counts
    kernel_buffers: Counts


class Machine(TypedDict):
    torch: str
    python: str
    system: str
    cpu: str
    cuda: str | None
    gpus: list[str]


class Size(TypedDict):
    ops: int
    inputs: int
    input_bytes: int


class Rate(TypedDict):
    failures: int
    runs: int


class _Output(TypedDict):
    schema: Literal[1]
    error: str | None


class CheckReport(_Output):
    """Of `check`, and of `minify` or `render` where no repro was written. Only the status healthy is a pass.

    `verdict` is the first of the `findings`. `error` says why the exit status is 125 or 130. `source` has your lines
    for the ops of `blame`, the most telling first. `workaround` is the line to paste, and `workaround_use` says where
    it goes and what it was tested on. `partitioners_differ` is true if only one of the default and min-cut
    partitioners shows the fault. `costs` has the worst first, and `notes` what to look at before sharing.
    """

    status: Status
    sites: list[Site]
    verdict: Finding | None
    stages: list[Stage]
    findings: list[Finding]
    source: list[Source]
    blame: Blame | None
    rounding: Rounding | None
    workaround: str | None
    workaround_use: str | None
    graph_at_fault: Phase | None
    partitioners_differ: bool | None
    errors_along_graph: ErrorsAlongGraph | None
    costs: list[Cost]
    compile_times: list[CompileTime]
    notes: list[str]
    calls: int
    graphs: int
    coverage: Coverage | None
    reprokit: str
    machine: Machine | None
    seconds: float


class MinifyReport(CheckReport):
    """Of `minify` and `render`, and report.json. Its verdict, stages and findings are those of the repro.

    `verified`: plain python showed the failure. `complete`: nothing more could be removed. `queries` counts the runs
    of the failing stage, and `graph_queries` those until the last op was removed. `timing` has seconds by phase.
    `culprit` is the step that --bisect found, and `likely_cause` a mismatch on fake tensors that the repro still has.
    `private_values` names the variables and options whose values the repro holds.
    """

    before: Size
    after: Size
    queries: int
    graph_queries: int
    timing: dict[str, float]
    culprit: str | None
    verified: bool
    complete: bool
    repro: str
    kernel: str | None
    needs: list[str]
    does_not_matter: list[str]
    likely_cause: Finding | None
    flaky: Rate | None
    has_recorded_values: bool
    private_values: list[str]
    other_failures: list[Finding]


class TargetsCheck(CheckReport):
    target: str


class TargetsFinding(Finding):
    target: str


class CheckOfSeveral(_Output):
    """Of `check` with a folder or several targets."""

    status: Status
    sites: list[Site]
    verdict: Finding | None
    stages: list[Stage]
    findings: list[TargetsFinding]
    targets: list[TargetsCheck]


class Point(TypedDict):
    point: str
    result: str
    detail: str


class BisectReport(_Output):
    verdict: Finding | None
    culprit: str | None
    range: list[str]
    workaround: str | None
    tested: list[Point]
    queries: int
    notes: list[str]
    markdown: str
    reprokit: str
    seconds: float


class RecordReport(_Output):
    """Its status is the command's exit status."""

    folder: str | None
    calls: int
    status: int | None


class SweepFinding(Finding):
    operators: list[str]
    dtypes: list[str]
    layout: str
    new: bool
    repro: str | None


class SweepReport(_Output):
    status: Status
    verdict: SweepFinding | None
    stages: list[Stage]
    findings: list[SweepFinding]
    operators: int
    samples: int
    skipped_samples: dict[str, int]
    untested: dict[str, str]
    remarks: list[str]
    now_passing: list[dict[str, str]]
    notes: list[str]
    reprokit: str
    machine: Machine | None
    seconds: float


class ListedGraph(TypedDict):
    number: int
    file: str
    line: int | None
    title: str
    ops: int | None
    inputs: int | None
    symbols: list[str]
    error: str | None


class Listed(TypedDict):
    """Of --list."""

    schema: Literal[1]
    listed: list[ListedGraph]


OUTPUTS = (CheckReport, MinifyReport, CheckOfSeveral, BisectReport, RecordReport, SweepReport, Listed)

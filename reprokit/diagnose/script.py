"""From a target to the first call and graph that diverges."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from reprokit.core.case import Case, Source
from reprokit.core.classification import Classification, Diagnosis, merged
from reprokit.core.environment import case_env
from reprokit.core.errors import CannotTest, Unreadable, Unsupported
from reprokit.core.events import Ended
from reprokit.core.outcome import (
    DYNAMO,
    EAGER,
    FAKE,
    INDUCTOR,
    JUDGING,
    Kind,
    Outcome,
    is_compiling,
    ladder,
    uses_dynamo,
)
from reprokit.core.progress import Progress
from reprokit.core.tensors import Recorded
from reprokit.diagnose.ladder import propagated, retry_if_healthy
from reprokit.diagnose.overrides import apply_overrides, check_device
from reprokit.diagnose.printed import examine
from reprokit.diagnose.repeats import REPEAT_NOTE, classify_with_repeats
from reprokit.diagnose.reruns import WholeCalls
from reprokit.diagnose.script_run import CompiledCall, RecordedGraph, ScriptRun
from reprokit.pool.client import Client
from reprokit.read.script_job import Mode, ScriptJob
from reprokit.read.target import Target

_COPYING_ERRORS = (
    "NameError",
    "UnboundLocalError",
    "AttributeError",
    "TypeError",
    "ImportError",
    "ModuleNotFoundError",
)

_TAPED_PLACES = 3
# Seconds spent on running a healthy case again. Whoever minifies it, or bisects its passes, has seen it fail.
CHECKING_PATIENCE, HUNTING_PATIENCE = 2, 8

Position = tuple[int, int]  # the compiled call, and the order within the script


def diagnose(client: Client, target: Target, progress: Progress, *, every_stage: bool, patience: float) -> Diagnosis:
    """`patience` is the seconds to spend on a failure that may show only sometimes."""
    options, env = client.options, case_env()
    fork_server = client.pool.fork_server(env)
    if INDUCTOR in options.selected(options.backend or INDUCTOR):
        fork_server.start_warming()
    if client.has_gpu or not (every_stage and options.only_fake):
        check_device(client, options.device)
    if target.graphs:
        try:
            return examine(client, target, progress, every_stage=every_stage, patience=patience)
        except Unreadable as error:
            if target.script is None:
                raise
            progress.step(f"{error} It is trusted, so it is run instead.")
    elif options.graph or options.symbols or options.inputs or options.default_symbol is not None:
        raise CannotTest(
            f"--graph, --sym, --default-sym and --input are for printed graphs, and {target.name} is run as a script."
        )
    target = target.as_script(Path(tempfile.mkdtemp(dir=client.pool.scratch)))
    with ExitStack() as stack:

        def start(mode: Mode, shown: bool = False) -> ScriptRun:
            job = ScriptJob(target, options, client.store, env, mode)
            return stack.enter_context(ScriptRun(client, job, progress.target_output if shown else None))

        progress.step(f"running {target.name}")
        recording = start(Mode.RECORD, shown=True)
        recording.advance()
        env = recording.job.env
        if not recording.calls:
            raise CannotTest(_failed_before_any_call(target, recording.ended, client.has_gpu))
        return _Examination(client, progress, recording, start, every_stage).run(patience)


class _Examination:
    def __init__(
        self,
        client: Client,
        progress: Progress,
        recording: ScriptRun,
        start: Callable[[Mode], ScriptRun],
        every_stage: bool,
    ) -> None:
        self.client, self.progress, self.recording, self.every_stage = client, progress, recording, every_stage
        self.whole = WholeCalls(client, progress, recording, start, every_stage)
        self.tables: list[tuple[Position, Classification]] = []
        self.not_tested: list[str] = []
        self.notes: list[str] = []
        self._digests: set[str] = set()
        self._taped: set[str] = set()

    def run(self, patience: float) -> Diagnosis:
        recording, first = self.recording, 0
        while True:
            calls = recording.calls[first:]
            self._test_window(calls, patience if first == 0 else 0)
            if self._first_blame() or recording.ended or len(recording.calls) == self.client.options.max_calls:
                return self._conclude()
            first = len(recording.calls)
            if recording.paused:
                self._clear_window()
            self.progress.step(f"no divergence in {first} calls; going on")
            recording.advance()

    def _test_window(self, calls: list[CompiledCall], patience: float) -> None:
        before = len(self.tables)
        for call in calls:
            if call.refused:
                self._not_tested(call, call.refused)
        # A call that Dynamo itself gets wrong comes before its own graphs, and spoils all later ones.
        suspect = self.whole.first_dynamo_problem(calls)
        graphs = [graph for graph in self.recording.graphs.values() if graph.positions]
        for number, graph in enumerate(sorted(graphs, key=lambda graph: graph.positions[0]), 1):
            blamed = self._first_blame()
            limit = blamed[0] if blamed else (suspect.call.number, 0) if suspect else None
            if limit is None or graph.positions[0] < limit:
                self.progress.step(f"checking graph {number} of {len(graphs)}")
                self._test_graph(graph, limit)
        if suspect and not self._first_blame():
            self._add((suspect.call.number, 0), partial(self.whole.explain, suspect))
        if self._first_blame() or suspect:
            return
        self.progress.step("running it with the real compiler")
        sensitive = any(outcome.sensitive for _, table in self.tables for outcome in table.outcomes)
        if missed := self.whole.first_backend_problem(calls, sensitive):
            self._add((missed.call.number, 0), partial(self.whole.explain, missed))
            return
        self._test_ops_between_graphs(calls)
        healthy = self.tables[before:]
        for index, (position, table) in enumerate(healthy, before):
            self.tables[index] = (position, retry_if_healthy(self.client, table, patience / len(healthy)))

    def _test_ops_between_graphs(self, calls: list[CompiledCall]) -> None:
        """Each costs a run of the script, so only the first broken call of the first few places is tested."""
        for call in calls:
            wanted = call.graph_break is not None and {FAKE, *JUDGING} & set(self.client.options.selected(call.backend))
            has_device = self.client.has_gpu or self.client.options.device in (None, "cpu")
            if wanted and has_device and call.where not in self._taped and len(self._taped) < _TAPED_PLACES:
                self._taped.add(call.where)
                if table := self.whole.with_all_ops(call):
                    self.tables.append(((call.number, 0), table))

    def _test_graph(self, graph: RecordedGraph, limit: Position | None) -> None:
        try:
            if isinstance(graph.template, str):
                raise Unsupported(graph.template)
            count = sum(limit is None or position < limit for position in graph.positions)
            case = graph.case()
            case = replace(case, calls=case.calls[:count])
            if case.digest not in self._digests:
                self._digests.add(case.digest)
                table = self._classify(case, graph)
                position = graph.positions[min(table.verdict.call, count - 1) if table.verdict else 0]
                if table.verdict and table.verdict.call >= count:
                    self.notes.append(REPEAT_NOTE)
                uses_transforms = any("_functorch" in node.target for node in case.graph.nodes)
                uses_transforms &= not any(node.op == "flex_attention" for node in case.graph.nodes)  # for its mask
                if table.blames_compiler and uses_transforms and not self.every_stage:
                    table = self.whole.in_public_terms(self.recording.calls[position[0]], table)
                self.tables.append((position, table))
        except Unsupported as error:
            call, reason = self.recording.calls[graph.positions[0][0]], str(error)
            if not call.refused:
                self._add(graph.positions[0], lambda: self.whole.as_source(call, reason))

    def _classify(self, recorded: Case, graph: RecordedGraph) -> Classification:
        case = apply_overrides(recorded, self.client.options, graph.mutated)
        if case.uses_cuda and not self.client.has_gpu:
            return propagated(self.client, case)
        if not (self.every_stage or self.tables):  # a reduction may follow
            self.client.spreads = True
            self.client.warm_up_workers(case)
        eager = self.client.run(case, EAGER)
        failure = eager.divergence
        script_failed = graph.returned < len(graph.calls) or bool(self.recording.ended and self.recording.ended.failure)
        if failure and not script_failed:
            if case.digest != recorded.digest:
                raise CannotTest(f"with --device or --backward as given, the model fails in eager: {failure.message}")
            raise Unsupported(f"its graph does not run outside the script ({failure.message})")
        table = classify_with_repeats(self.client, case, eager, self.every_stage)
        if table.verdict and uses_dynamo(table.verdict.stage) and case.digest == recorded.digest:
            self._refuse_artefact(table, graph)
        return table

    def _refuse_artefact(self, table: Classification, graph: RecordedGraph) -> None:
        """A case can fail for being a copy. That is not the user's bug."""
        case, verdict = table.case, table.verdict
        assert case and verdict
        retraced = next((o for o in table.outcomes if o.stage == DYNAMO), Outcome(DYNAMO, "skipped"))
        if retraced.status == "skipped" and verdict.kind == Kind.ERROR:
            retraced = self.client.run(case, DYNAMO, table.outcome(EAGER))
        if retraced.divergence:  # in the script, Dynamo has just handled this very graph
            raise Unsupported(f"Dynamo cannot trace its own graph again ({retraced.message})")
        if verdict.exception in _COPYING_ERRORS and verdict.stage not in ladder(INDUCTOR):
            call = self.recording.calls[graph.positions[: verdict.call + 1][-1][0]]
            if not self.whole.really_fails(call):
                raise Unsupported(f"its backend does not work when copied into a repro ({verdict.message})")

    def _add(self, position: Position, classify_call: Callable[[], Classification]) -> None:
        try:
            self.tables.append((position, classify_call()))
        except Unsupported as error:
            self._not_tested(self.recording.calls[position[0]], str(error))

    def _not_tested(self, call: CompiledCall, reason: str) -> None:
        if (text := f"the call at {call.where} cannot be tested: {reason}") not in self.not_tested:
            self.not_tested.append(text)

    def _first_blame(self) -> tuple[Position, Classification] | None:
        return min(
            (entry for entry in self.tables if entry[1].blames_compiler), key=lambda entry: entry[0], default=None
        )

    def _clear_window(self) -> None:
        self.tables = [
            (position, table if table.findings else replace(table, case=None)) for position, table in self.tables
        ]
        tensors = (tensor for _, table in self.tables if table.case for _, tensor in table.case.all_tensors())
        self.client.store.keep_only({tensor.data.key for tensor in tensors if isinstance(tensor.data, Recorded)})
        self.recording.forget_window()
        self.whole.forget_window()

    def _conclude(self) -> Diagnosis:
        recording = self.recording
        diverged = [entry for entry in self.tables if entry[1].verdict]
        diverged.sort(key=lambda entry: (entry[1].verdict.stage == FAKE, entry[0]))  # type: ignore[union-attr]
        chosen = self._first_blame() or next(iter(diverged), None)
        if not chosen and self.not_tested:
            raise CannotTest(self.not_tested[0])
        if not chosen and recording.ended and recording.ended.failure and self.whole.script_goes_on():
            raise CannotTest(
                f"{recording.ended.where} fails only while it is recorded ({recording.ended.failure.message}), so its "
                "later calls cannot be tested. Recording does not run the backend: remove what relies on that."
            )
        compiles = any(map(is_compiling, self.client.options.selected(recording.calls[0].backend)))
        if not self.tables or (compiles and not chosen and not recording.graphs):
            reason = next((f" ({call.graph_break})" for call in recording.calls if call.graph_break), "")
            raise CannotTest(
                f"Dynamo captured no graph{reason}, so nothing was compiled and nothing can be compared. "
                "TORCH_LOGS=graph_breaks tells more."
            )
        notes = [*recording.notes, *self.notes[:1], *self.whole.notes, *self.not_tested]
        if not chosen:
            notes += self._limits_of_a_clean_result()
        table = chosen[1] if chosen else merged([table for _, table in self.tables])
        others = [other for _, other in self.tables if other is not table and other.findings]
        where = chosen and f"call {chosen[0][0] + 1}, at {recording.calls[chosen[0][0]].where}"
        is_part = chosen and table.case and isinstance(table.case.program, Source)
        size = self._largest_graph(chosen[0][0]) if chosen and is_part else None
        cases = [shown.case for _, shown in ([chosen] if chosen else self.tables) if shown.case]
        return Diagnosis(
            table,
            where,
            calls=len(recording.calls),
            graphs=len(recording.graphs),
            notes=notes,
            size=size,
            other_findings=others,
            cases=cases,
            incomplete=self._early_end(),
            opened=recording.opened,
        )

    def _largest_graph(self, call: int) -> dict[str, int] | None:
        graphs = (graph for graph in self.recording.graphs.values() if graph.calls and isinstance(graph.template, Case))
        sizes = [graph.case().measure() for graph in graphs if any(number == call for number, _ in graph.positions)]
        return max(sizes, key=lambda size: size["ops"], default=None)

    def _early_end(self) -> str | None:
        ended = self.recording.ended
        if not (ended and ended.failure):
            return None
        return f"the script ended early at {ended.where} ({ended.failure.message}); later calls were not tested"

    def _limits_of_a_clean_result(self) -> list[str]:
        ended, notes = self.recording.ended, []
        if ended is None:
            notes.append(f"calls after the first {len(self.recording.calls)} were not tested")
        notes += filter(None, [self._early_end()])
        if broken := next((call for call in self.recording.calls if call.graph_break), None):
            notes.append(
                f"the call at {broken.where} has a graph break ({broken.graph_break}); "
                "what Dynamo leaves out of its graphs runs uncompiled"
            )
        if self.client.options.backward is None and not any(call.backward for call in self.recording.calls):
            notes.append("the target runs no backward pass, so gradients were not tested; --backward adds one")
        return notes


def _failed_before_any_call(target: Target, ended: Ended | None, has_gpu: bool) -> str:
    failure = ended and ended.failure
    if not ended or not failure:
        return f"{target.name} ended before it called a model. Make it reach a compiled call."
    text = f"{ended.where} fails before any model is called: {failure.message}."
    if failure.exception in ("ModuleNotFoundError", "ImportError"):
        return f"{text} Install what it imports for the Python that runs reprokit."
    if not has_gpu and any(word in failure.message for word in ("CUDA", "NVIDIA")):
        return f"{text} It needs a CUDA device and this machine has none: run it on one that has."
    if re.search(r"\b(LOCAL_)?RANK\b|\bWORLD_SIZE\b", failure.message):
        return f"{text} If it is a script for torchrun, use: torchrun --nproc-per-node N -m reprokit ..."
    if failure.exception == "EOFError":
        return f"{text} It gets no standard input: let it read a file."
    if failure.exception == "SystemExit":
        return f"{text} If it needs arguments, put them after --."
    return f"{text} Make it run under plain python first."

"""Run one reduction: pin the failure, shrink it, explain it, and verify the result."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path

from reprokit.diagnose.forward_or_backward import find_graph_at_fault
from reprokit.diagnose.guards import stale_guard
from reprokit.diagnose.ladder import classify
from reprokit.diagnose.rounding import explain_rounding
from reprokit.minify import state
from reprokit.minify.edit import Answer, Context, Pass
from reprokit.minify.explain import Explanation, explain
from reprokit.minify.kernel import write_kernel
from reprokit.minify.oracle import Oracle
from reprokit.minify.output import Output
from reprokit.minify.passes import PHASES, PHASES_OF_THE_SAME_SIZE
from reprokit.minify.private_values import origins_in
from reprokit.minify.reducer import Reducer, Step
from reprokit.minify.verify import Rate, ReproWriter, attempts_for, has_recorded_values, privacy_notes
from reprokit.model.blame import DECOMPOSITION, GUARD, PASS
from reprokit.model.classification import Classification
from reprokit.model.costs import MEASURED
from reprokit.model.errors import Cancelled, CannotTest, Unsupported
from reprokit.model.outcome import (
    COST,
    EAGER,
    FAKE,
    INDUCTOR,
    NUMERIC_KINDS,
    Across,
    Divergence,
    Kind,
    Outcome,
    is_compiling,
    same_failure,
)
from reprokit.model.rounding import Rounding
from reprokit.pool.client import Client
from reprokit.pool.pool import in_background
from reprokit.report.progress import Progress
from reprokit.report.report import Reduction, Report

_RATE_RUNS = 20
_SECONDS_FOR_COLLECT_ENV = 60  # it runs nvidia-smi, which can hang
_JOBS_WITH_ONE_TO_SPARE = 4
_MISSED_IN_A_QUERY = 0.05


@dataclass(frozen=True)
class Request:
    folder: Path | None = None
    _: KW_ONLY
    reduce: bool = True
    level: str = "torch"
    time_limit: float | None = None
    resume: bool = False
    force: bool = False
    bisect: bool = False
    workaround: bool = False
    limits_the_check: bool = True  # else the time limit starts with the reduction
    with_test: bool = True  # write test_repro.py
    is_wanted: Callable[[Divergence], bool] = lambda verdict: True  # else the verdict is only reported


class Minification:
    def __init__(
        self, client: Client, output: Output, request: Request, progress: Progress, report: Report, start: float
    ) -> None:
        assert report.table and report.table.case
        self.client, self.output, self.request, self.progress, self.report = client, output, request, progress, report
        counted_from = start if request.limits_the_check else time.monotonic()
        self.deadline = None if request.time_limit is None else counted_from + request.time_limit
        self.journal = state.Journal(output.state)
        self.earlier_queries = 0
        self.rate: Rate | None = None
        self.explanation = Explanation()
        self.complete = False
        self.start, self.timing = start, {"diagnosis": time.monotonic() - start}
        self.on_smallest: Callable[[Classification, Rate | None], None] = lambda table, rate: None
        self.rank = report.verdict.rank if report.verdict else None
        self._written: tuple[int, ...] | None = None
        client.uses_all_gpus = True
        self._pin(self._made_renderable(report.table))

    def _made_renderable(self, table: Classification) -> Classification:
        """Return a classification that a repro can show.

        A fake mismatch deep inside a graph, or in its backward pass, becomes a case of that one op.
        """
        assert table.case and table.verdict
        if table.verdict.renderable:
            return table
        isolated = self.client.isolate_fake(table.case, table.verdict.signature)
        smaller = isolated and classify(
            replace(self.client, options=replace(self.client.options, fake=True, stages=())), isolated
        )
        same = [d for d in (smaller.findings if smaller else ()) if same_failure(d, table.verdict)]
        if not (isolated and smaller and same and same[0].renderable):
            raise CannotTest(f"no repro could be made: the op does not fail alone. {table.verdict.message}")
        settings, source = table.case.settings, table.verdict.source
        graph = isolated.graph.map_nodes(lambda node: replace(node, location=source))
        case = replace(isolated, program=graph).with_settings(
            backend=settings.backend, backend_code=settings.backend_code
        )
        return replace(smaller, case=case, pinned=same[0])

    def _pin(self, table: Classification) -> None:
        assert table.case and table.verdict
        self.table, failure = table, table.verdict
        first = 0 if is_compiling(failure.stage) else failure.call
        case = replace(table.case, calls=table.case.calls[first : failure.call + 1])
        self.oracle = Oracle(self.client, table, case, self.journal)
        context = Context(
            self.oracle,
            replace(failure, call=failure.call - first),
            device_pinned=self.client.options.device is not None,
            blamed=frozenset(node.name for node in table.blamed_nodes),
        )
        self.reducer = Reducer(
            case,
            self.oracle.test,
            context,
            1 if failure.kind in MEASURED else self.client.jobs_for(case),
            self._on_answer,
        )
        in_eager = table.outcome(EAGER).divergence
        self.writer = ReproWriter(
            self.client, self.output, self.oracle.timeout, bool(in_eager and in_eager.call <= failure.call)
        )

    def run(self, before: dict[str, int]) -> None:
        self.before = before
        try:
            self._checkpoint()
            if self.request.reduce:
                start = time.monotonic()
                self._reduce_in_time()
                self.timing["reduction"] = time.monotonic() - start
            self._finish()
        except KeyboardInterrupt:
            self.report.interrupted = True
            self._checkpoint()
            self._describe(self.reducer.history[-1], verified=False)

    def _reduce_in_time(self) -> None:
        timer = threading.Timer(max((self.deadline or 0) - time.monotonic(), 0), self.client.stop.set)
        timer.daemon = True
        if self.deadline is not None:
            timer.start()
        try:
            self._reduce()
            if self._pin_wrong_values():
                self._reduce()
            # Below AOTAutograd, a subclass is plain tensors.
            if (self.request.level == "aten" or self.reducer.best.has_subclasses) and self._lower():
                self._reduce()
            if self.reducer.has_stalled:
                self.report.notes.append(
                    "a step of the reduction had stopped making progress, so the repro may not be minimal"
                )
            self.explanation, self.complete = (
                explain(self.reducer, ask_more=self.rate is None and self.oracle.pinned.stage != COST),
                True,
            )
        except Cancelled:
            self.report.notes.append("the time limit passed, so the repro may not be minimal; --resume goes on")
            self.explanation = explain(self.reducer, ask_more=False)
        finally:
            timer.cancel()
            if timer.ident:
                timer.join()
        self.client.stop.clear()

    def _reduce(self) -> None:
        # Smaller sizes would leave only the overhead of a call to measure.
        phases = PHASES_OF_THE_SAME_SIZE if self.oracle.pinned.kind in MEASURED else PHASES
        if self.table.blame and self.table.blame.level in (PASS, DECOMPOSITION):
            self._reduce_without_kernels(phases)
        self.reducer.reduce(phases)
        self._verify_ahead()
        # A failure seldom slips to an earlier stage, so only then is every candidate tested there too.
        while stage := self.oracle.slips_to(self.reducer.best):
            self.oracle.guarded.append(stage)
            self.reducer.start_over()
            self._checkpoint()
            self.reducer.reduce(phases)
        self.oracle.guarded += self.oracle.earlier_stages[-1:]  # for the explanation's claims
        self.timing["accepted"] = self.timing.get("accepted", 0) + self.reducer.accepted_seconds
        if self.rate is None and self._is_flaky():
            self._measure_rate()
            self.oracle.trials = attempts_for(self.rate, _MISSED_IN_A_QUERY)
            self.reducer.context.sweep = 0
            self.reducer.reduce(PHASES)
            self._measure_rate()

    def _reduce_without_kernels(self, phases: Sequence[Sequence[Pass]]) -> None:
        """Most of a query is the building of kernels, which a fault of the graphs does not need."""
        self.oracle.without_kernels = True
        try:
            if self.reducer.ask([self.reducer.best]) == [Answer.FAILS]:
                self.reducer.reduce(phases)
        finally:
            self.oracle.without_kernels = False
        if len(self.reducer.history) > 1 and not self.reducer.confirm_best():
            self.reducer.start_over()
            self._checkpoint()

    def _verify_ahead(self) -> None:
        step = self.reducer.history[-1]
        assert step.failure
        # A deadline would cancel it, a measurement needs the machine to itself, and ranks are tried in two ways.
        is_plain = step.failure.kind not in (*MEASURED, Kind.TIMEOUT) and step.case.settings.world is None
        if is_plain and self.deadline is None and self.rate is None and self.reducer.jobs > 1:
            self.writer.run_ahead(step.case, step.failure)

    def _is_flaky(self) -> bool:
        pinned, case = self.oracle.pinned, self.reducer.best
        costly = pinned.stage == INDUCTOR or case.uses_cuda
        runs = 0 if pinned.kind == Kind.TIMEOUT or pinned.stage in (FAKE, COST) else 2 if costly else 8
        return self.oracle.rate(case, runs, self.reducer.jobs) < runs

    def _measure_rate(self) -> None:
        self.progress.step("measuring how often it fails")
        self.rate = (self.oracle.rate(self.reducer.best, _RATE_RUNS, self.reducer.jobs), _RATE_RUNS)

    def _pin_wrong_values(self) -> bool:
        """Pin wrong values instead, if the smallest case for wrong gradients or mutations has them.

        Return whether it has.
        """
        pinned, case = self.oracle.pinned, self.reducer.best
        if pinned.kind not in (Kind.GRADIENTS, Kind.MUTATION):
            return False
        if not self.oracle.may_follow_from(self.client.run(case, pinned.stage, self.client.run(case, EAGER))):
            return False
        table = classify(self.client, case, every_stage=False)
        if not (table.verdict and (table.verdict.stage, table.verdict.kind) == (pinned.stage, Kind.VALUES)):
            return False
        self.report.notes.append(f"the target shows {pinned.label}, which comes from these wrong values")
        self._repin(table)
        return True

    def _repin(self, table: Classification) -> None:
        self.earlier_queries, self._written = self.earlier_queries + self.reducer.queries, None
        self._pin(table)

    def _lower(self) -> bool:
        """Pin the ATen graph that fails at the same stage, and return whether there is one.

        A wrong gradient is a wrong value there.
        """
        pinned = self.oracle.pinned
        wanted = [pinned, replace(pinned, kind=Kind.VALUES)] if pinned.kind in NUMERIC_KINDS else [pinned]
        self.progress.step("lowering to ATen")
        for decompose in (True, False) if pinned.stage == INDUCTOR else (False,):
            for case in self.client.lower(self.reducer.best, decompose):
                try:
                    table = classify(self.client, case, every_stage=False)
                except Unsupported:
                    continue
                found = table.verdict
                if found and found.renderable and any(same_failure(found, one, Across.COMPILERS) for one in wanted):
                    self._repin(table)
                    return True
        stays = "keeps its tensor subclass" if self.reducer.best.has_subclasses else "stays at the torch level"
        self.report.notes.append(f"the failure does not show in the ATen graphs, so the repro {stays}")
        return False

    def _on_answer(self, pass_name: str, improved: bool) -> None:
        if improved:
            self._checkpoint()
        elif self.reducer.context.sweep and self.reducer.jobs >= _JOBS_WITH_ONE_TO_SPARE:
            self._verify_ahead()  # a later sweep seldom changes anything
        self.progress.reducing(self.reducer.best.measure(), self.earlier_queries + self.reducer.queries, pass_name)
        if self.client.stop.is_set():
            raise Cancelled

    def _checkpoint(self) -> None:
        step = self.reducer.history[-1]
        assert step.failure
        # A resumed run retraces its steps, and must not put a larger repro in place of the one on disk.
        replaying = self.request.resume and self.output.repro.exists() and not self.journal.has_new_answers
        if step.case.size != self._written and not replaying:
            self.writer.write(step.case, step.failure, Explanation(), self.rate)
            self._written = step.case.size

    def _finish(self) -> None:
        """Verify the best case. If it fails only inside workers, fall back on larger ones."""
        history = self.reducer.history
        environment = in_background(self.client.environment)
        smallest_graph = next(
            i for i, step in enumerate(history) if step.case.program.ops == history[-1].case.program.ops
        )
        for index in dict.fromkeys((len(history) - 1, smallest_graph, smallest_graph // 2, 0)):
            step = history[index]
            assert step.failure
            if stage := self.oracle.slips_to(step.case):  # as it can where the time limit cut the reduction short
                if index == len(history) - 1:
                    self.report.notes.append(f"a smaller repro was not kept: it already fails at the stage {stage}")
                self.explanation = Explanation()
                continue
            self.report.rounding = self.writer.rounding = self._rounding(step)
            self.progress.step("verifying the repro with plain python")
            with ThreadPoolExecutor(1) as thread:
                ladder = thread.submit(self._final_table, step)
                ladder.add_done_callback(partial(self._pass_on, self.rate))
                verified, self.rate = self.writer.verify(step.case, step.failure, self.explanation, self.rate)
            if verified:
                self.timing["verified"] = time.monotonic() - self.start
                self.report.table = ladder.result()
                self.report.blame = self.report.table.blame or self.report.blame
                if self.report.blame and self.report.blame.level == GUARD:  # fewer things change in the smaller case
                    self.report.blame = stale_guard(step.case) or self.report.blame
                self.report.graph_at_fault = find_graph_at_fault(self.client, self.report.table)
                self._describe(step, verified=True)
                assert self.report.reduction
                self.report.reduction.output = self.writer.printed
                if wait([environment], _SECONDS_FOR_COLLECT_ENV).done:
                    self.report.reduction.environment = environment.result()
                if self.request.level == "kernel":
                    write_kernel(self.client, self.output, self.report, self.request.force)
                return
            if index == len(history) - 1 > 0:
                self.report.notes.append(f"a smaller repro was not kept: {self.writer.problem}")
            self.explanation = Explanation()
        self._describe(step, verified=False)
        self.complete = True
        assert self.report.reduction
        self.report.reduction.repro = self.output.mark_unverified()
        self.report.error = (
            f"no repro could be verified: {self.writer.problem}. The attempt is in {self.report.reduction.repro}."
        )

    def _rounding(self, step: Step) -> Rounding | None:
        """A fixed tolerance may take rounding for a fault, and a maintainer must be told."""
        assert step.failure
        if not (self.client.options.has_tolerance and step.failure.kind in NUMERIC_KINDS):
            return None
        return explain_rounding(self.client, [replace(self.table, case=step.case, pinned=step.failure)], in_full=False)

    def _pass_on(self, rate: Rate | None, table: Future[Classification]) -> None:
        if not table.exception():
            self.on_smallest(table.result(), rate)

    def _final_table(self, step: Step) -> Classification:
        assert step.failure
        if not self.request.reduce and step.case.digest == (self.table.case and self.table.case.digest):
            return self.table
        if step.failure.stage == COST:
            return replace(self.table, case=step.case).with_outcome(Outcome.diverged(step.failure))
        table = classify(self.client, step.case)
        if not any(same_failure(found, step.failure) for found in table.outcome(step.failure.stage).divergences):
            table = table.with_outcome(Outcome.diverged(step.failure))  # it shows only sometimes
        # The verdict is what the repro shows, whatever else the ladder finds in the smaller case.
        # In a case this small, no other step can be the cause.
        suspects = tuple(replace(suspect, is_clear=True) for suspect in table.inspection.suspects)
        return replace(table.with_inspection(replace(table.inspection, suspects=suspects)), pinned=step.failure)

    def _describe(self, step: Step, verified: bool) -> None:
        assert step.failure
        if not verified:
            self.report.table = replace(self.table, case=step.case, pinned=step.failure)
        assert self.report.table
        self.report.table = self.report.table.on_rank(self.rank)
        case, history = step.case, self.reducer.history
        self.report.notes += [
            f"{other.where or 'another call'} fails too, and was not reduced: {other}"
            for other in self.report.other_findings
            if not other.is_warning
        ]
        self.report.other_findings = []
        self.report.reduction = Reduction(
            before=self.before,
            after=case.measure(),
            queries=self.earlier_queries + self.reducer.queries,
            graph_queries=self.earlier_queries
            + next(s.queries for s in history if s.case.program.ops <= case.program.ops),
            repro=self.output.repro,
            text=self.output.repro.read_text(),
            timing={**self.timing, "supervisor_cpu": time.process_time()},
            verified=verified,
            complete=self.complete,
            needs=self.explanation.needs,
            irrelevant=self.explanation.irrelevant,
            rate=self.rate,
            has_recorded_values=has_recorded_values(case),
            private_values=origins_in(case),
            other_failures=list(self.oracle.others.values()),
        )
        self.report.notes += privacy_notes(self.output, self.report.reduction)

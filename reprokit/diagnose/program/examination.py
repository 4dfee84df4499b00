"""Watch one run of a program, and test its recordings as they come."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from reprokit.diagnose.costs.listing import CostChecks
from reprokit.diagnose.findings import Findings
from reprokit.diagnose.program import closing
from reprokit.diagnose.program.collective_checks import CollectiveChecks
from reprokit.diagnose.program.endings import Endings
from reprokit.diagnose.program.functions import Functions
from reprokit.diagnose.program.graphs import Graph
from reprokit.diagnose.program.launch import InProcessLaunch, Launch, plan_for
from reprokit.diagnose.program.recording import RAISES_AS_EXPECTED, RecordedGraph, Recording, WholeCall
from reprokit.diagnose.program.second_runs import ANOTHER_WAY, REFUSED, run_again, was_refused
from reprokit.diagnose.program.stored import StoredLaunch
from reprokit.diagnose.tester import Tester
from reprokit.model.blame import CACHE, Blame
from reprokit.model.case import Case
from reprokit.model.classification import Diagnosis
from reprokit.model.errors import FULL_DISK, Cancelled, CannotTest
from reprokit.model.outcome import EAGER, Kind, is_compiling
from reprokit.model.reasons import Check, Omission, Reason
from reprokit.pool.client import MAX_JOBS
from reprokit.protocol import events
from reprokit.protocol.confinement import Confinement
from reprokit.protocol.environment import available_cores, available_memory, why_compiler_is_off
from reprokit.protocol.inbox import MOST_UNTESTED_BYTES, Plan
from reprokit.read.target import Target
from reprokit.report.ledger import WHOLE_RUN, Ledger
from reprokit.report.report import untestable

SECONDS_TO_FINISH = 45  # that a script which has changed no file gets, once its verdict is known
_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_ROUNDS = 2


def examine_program(tester: Tester, target: Target) -> Diagnosis:
    plan = replace(plan_for(tester.client, target), first_calls_only=bool(tester.client.options.reduce_for))
    tester.progress.step(f"running {target.name}")
    if target.live and not tester.client.options.reduce_for:
        # A compiler that crashes would take the caller with it, so workers meet it first.
        run = _Examination(tester, target, replace(plan, runs_backends=False)).watch()
        if tester.findings.first or not run.wants_real_backends():
            return run.conclude()
    run = _Examination(tester, target, plan).watch()
    if not tester.findings.blames_compiler() and (missed := run.calls_that_were_missed()):
        run = _with_missed_calls(run, *missed)
    _blame_a_cache(run)
    return run.conclude()


def _blame_a_cache(run: _Examination) -> None:
    """Where a worker's cold compilation is right and cached code was wrong, run the program cold up to that call."""
    tester, first = run.tester, run.tester.findings.first
    if not (first and first.table.blames_compiler and first.table.case is None) or run.target.live:
        return
    call, hits = first.position[0], [e for e in run.recording.others if isinstance(e, events.CacheHit)]
    compiling = {ref for graph in run.recording.graphs if call.where in graph.sites for ref in graph.compiled_in}
    hits = [hit for hit in hits if hit.call is None or hit.call in compiling]
    if not (hit := next(iter(hits), None)):
        return
    plan = replace(run.launch.plan, focus=frozenset({call.number}), last_call=call.number, without_graph_caches=True)

    def attempt(confinement: Confinement | None) -> str | None:
        own = replace(tester, findings=Findings(), _digests=set())
        cold = _Examination(own, run.target, plan, is_second=True, confinement=confinement).watch()
        again = [other.call for _, other in cold.recording.graph_calls() if other.call.number == call.number]
        if own.findings.blames_compiler():
            return None
        assert first.table.verdict
        check = Check.GRADIENTS if first.table.verdict.phase == "backward" else Check.OUTPUTS
        if not any(ref.where == call.where and cold.ledger.has_passed(ref.where, check, ref.key) for ref in again):
            return REFUSED if was_refused(run.launch, cold.launch) else ANOTHER_WAY
        made = (text for graph in cold.recording.graphs if call.where in graph.sites for text in graph.texts)
        diff = _beside(first.table.verdict.phase, [text for each in hits for text in each.code], list(made))
        tester.findings.causes[first.position] = Blame(CACHE, f"{hit.cache}, entry {hit.key}", (), diff=diff)
        return None

    question = f"whether {hit.cache} holds stale code"
    if problem := run_again(tester, run.launch, question, attempt):
        tester.findings.note(f"it is not known {question}: {problem}")


def _beside(phase: str, cached: list[tuple[str, str]], cold: list[tuple[str, str]]) -> str:
    """Return how the cached graph and code differ from those of a cold compilation."""
    sides = ([line for at, text in side if at == phase for line in text.splitlines()] for side in (cached, cold))
    old, new = sides
    names = f"{phase} graph, from the cache", f"{phase} graph, compiled cold"
    return "\n".join(difflib.unified_diff(old, new, *names, lineterm="", n=1)) if old and new else ""


def _with_missed_calls(first: _Examination, numbers: frozenset[int], question: str) -> _Examination:
    """Run the program again up to these calls, and record them. Return the run that has found more."""
    tester, runs = first.tester, [first]
    plan = replace(first.launch.plan, focus=numbers, last_call=max(numbers))

    def attempt(confinement: Confinement | None) -> str | None:
        own = replace(tester, findings=Findings(notes=list(tester.findings.notes)), _digests=set())
        second = _Examination(own, first.target, plan, is_second=True, confinement=confinement).watch()
        if own.findings.blames_compiler() or (own.findings.first and not tester.findings.first):
            runs.append(second)
        elif all(status.calls <= max(numbers) for status in second.recording.statuses().values()):
            return REFUSED if was_refused(first.launch, second.launch) else ANOTHER_WAY
        elif first.unseen_nan and not second.recording.has_turned_non_finite & numbers:
            return ANOTHER_WAY
        return None

    if problem := run_again(tester, first.launch, question, attempt):
        reason = Reason.UNEXPLAINED if first.unseen_nan else Reason.ENDED_EARLY
        tester.findings.ledger.omit_run(reason, f"it is not known {question}: {problem}")
    return runs[-1]


class _Examination:
    def __init__(
        self,
        tester: Tester,
        target: Target,
        plan: Plan,
        is_second: bool = False,
        confinement: Confinement | None = None,
    ) -> None:
        self.tester, self.client, self.target = tester, tester.client, target
        kind = StoredLaunch if target.recording else InProcessLaunch if target.live or target.inbox else Launch
        self.launch = kind(self.client, target, plan, None if is_second else tester.progress, confinement)
        self.recording = Recording(self.client, self.launch.inbox, expects_errors=target.has_passed)
        self.ledger = tester.findings.ledger
        self.endings = Endings(tester, self.launch, self.recording)
        self.functions = Functions(tester, self.recording)
        self.collectives = CollectiveChecks(tester, self.recording)
        self.graphs: dict[RecordedGraph, Graph] = {}
        self._verdict_since: float | None = None
        self._waits_for_the_gpu = False
        self._last_round = 0.0
        self._trouble: Exception | None = None

    def watch(self) -> _Examination:
        with self.launch as launch:
            while not launch.has_ended(_POLL_SECONDS):
                if self.client.cancelled():
                    raise Cancelled
                try:
                    self._keep_up()
                except Cancelled:
                    raise
                except Exception as error:  # it is reprokit's trouble, and the program goes on
                    self._give_up(error)
                self._stop_if_pointless()
        if self._trouble:
            if not self.tester.findings.blames_compiler():
                raise self._trouble
            self.ledger.omit(WHOLE_RUN, [Check.RUN], Omission.of(self._trouble, Reason.UNSUPPORTED))
            return self
        self._take_news()
        self.endings.account_for_the_end()
        self._test(final=True)
        if not self.client.options.reduce_for:
            self._test_what_graphs_lack()
        return self

    def _keep_up(self) -> None:
        if self._trouble or self.recording.untested_bytes < MOST_UNTESTED_BYTES:
            self._take_news()
        is_due = time.monotonic() - self._last_round > _SECONDS_BETWEEN_ROUNDS
        has_hang = self.endings.look_for_hangs()
        if not self._trouble and (has_hang or (is_due and self._has_room())) and self._test(final=False):
            self._last_round = time.monotonic()

    def _give_up(self, error: Exception) -> None:
        if self._trouble is None:
            self._trouble, self._verdict_since = error, time.monotonic()
            self.launch.stop_recording()
            self.tester.progress.step(f"nothing more is tested ({error}); {self.target.name} is still running")

    def _take_news(self) -> None:
        self.recording.take_parcels()
        if gave_up := self.recording.event(events.GaveUp):
            raise CannotTest(gave_up.message)
        self.endings.account_for_backward_failures()

    def _has_room(self) -> bool:
        """Tell whether workers can run beside the program without taking memory that it may need."""
        if self.client.options.every_call:  # then the program waits for the workers
            return True
        if self._waits_for_the_gpu:
            return False
        new = [g.case(g.calls[:1]) for g in self.recording.graphs if g.calls and g not in self.graphs]
        whole = [call.case() for call in self.recording.whole_calls.values() if call.is_replayable and not call.tested]
        # However much of a GPU is free now, the program may need it later.
        if any(case.uses_cuda for case in (*new, *whole)):
            self._waits_for_the_gpu = True
            self.tester.progress.step(
                f"running {self.target.name}, which has the GPU to itself; its calls are tested once it ends, "
                "and --max-calls ends it sooner"
            )
            return False
        return 16 * max((case.measure()["input_bytes"] for case in new), default=0) <= available_memory()

    def _stop_if_pointless(self) -> None:
        launch, findings = self.launch, self.tester.findings
        if self.recording.event(events.Stopped) or findings.shows(Kind.TIMEOUT):
            return launch.stop()
        if findings.blames_compiler() and self._verdict_since is None:
            self._verdict_since = time.monotonic()
            assert findings.first
            self.tester.progress.step(f"found {findings.first.table.verdict}; {self.target.name} is still running")
        if self._verdict_since and time.monotonic() - self._verdict_since > SECONDS_TO_FINISH:
            self._verdict_since = float("inf")
            if launch.is_disposable():
                findings.note("the script had changed no file, and was stopped once its verdict was known")
                launch.stop()
        return None

    # Testing

    def _test(self, final: bool) -> bool:
        """Test what is ready, graphs first since they explain whole calls. Tell whether there was anything."""
        if self.client.options.reduce_for:
            return False
        for graph in self.recording.graphs:
            if isinstance(graph.template, Case) and graph.calls and graph not in self.graphs:
                self.graphs[graph] = Graph(self.tester, graph, self.functions, self._is_a_programs(graph))
                if not self.client.options.device:
                    self.tester.warm_up_workers(graph.case(graph.calls[:1]))  # while the program compiles it
        graphs = [checks for checks in self.graphs.values() if checks.has_work(final)]
        with self._asking_ahead(graphs) if final else contextlib.nullcontext():
            self._side_by_side([partial(self._check_graph, checks, final) for checks in graphs])
            with self.ledger.attempt(WHOLE_RUN, [Check.RUN]):
                self.collectives.check()
            functions = self._ready_functions(final)
            for call in (call for calls in functions for call in calls):
                call.tested = True
            self._side_by_side([partial(self.functions.check, calls) for calls in functions])
        if (graphs or functions) and not final:
            findings = self.tester.findings
            cases = [*(entry.table.case for entry in findings.tested), *findings.cut_from.values()]
            cases += [graph.case(checks.calls_in_use()) for graph, checks in self.graphs.items()]
            self.recording.forget_tested({key for case in cases if case for key in case.data_keys()})
        return bool(graphs or functions)

    def _ready_functions(self, final: bool) -> list[list[WholeCall]]:
        functions: dict[str, list[WholeCall]] = {}
        waiting = {call.call for _, call in self.recording.graph_calls() if not call.tested}
        for call in self.recording.whole_calls.values():
            if not call.tested and (final or (call.ended and call.call not in waiting)):
                functions.setdefault(call.function, []).append(call)
        return list(functions.values())

    @contextlib.contextmanager
    def _asking_ahead(self, graphs: list[Graph]) -> Iterator[None]:
        """While the first graphs go down the ladder, have the real results compared in the room that is left."""
        items = [*(call for checks in graphs for call in checks.graph.calls), *self.recording.whole_calls.values()]
        with self.functions.ahead.asking() as start:
            with contextlib.suppress(CannotTest, RuntimeError):  # the checks meet it too, and enter it
                is_healthy = not (self.tester.findings.first or any(item.failure for item in items))
                if (
                    is_healthy
                    and self._spare_cores()
                    and (width := min((checks.jobs() for checks in graphs), default=0) // 2)
                ):
                    tasks = [checks.questions() for checks in graphs]
                    tasks += map(self.functions.questions, self._ready_functions(final=True))
                    start(itertools.chain(*tasks), width)
            yield

    def _is_a_programs(self, graph: RecordedGraph) -> bool:
        """Tell whether the graph is called by a program that has chosen its backend, and not by reprokit."""
        is_called_by_us = any(site.line is None and site.call.where in graph.sites for site in self.recording.sites)
        return not (self.target.repro or self.target.live or is_called_by_us)

    def _check_graph(self, checks: Graph, final: bool) -> None:
        graph, tester = checks.graph, self.tester
        if not tester.every_stage and tester.findings.blames_compiler(up_to=graph.calls[0].position):
            return checks.mention_what_differs(final)
        if not (checks.tables or checks.was_compared):
            tester.progress.step(f"checking graph {list(self.graphs).index(graph) + 1} of {len(self.graphs)}")
        checks.check_what_is_ready(final)

    def _spare_cores(self) -> int:
        """Return how many more tasks there are cores for. Each runs several stages at once itself."""
        return min(self.client.options.jobs or available_cores(), MAX_JOBS) // 4

    def _side_by_side(self, tasks: list[Callable[[], None]]) -> None:
        if (width := self._spare_cores()) <= 1 or len(tasks) < 2:
            for task in tasks:
                task()
            return
        with ThreadPoolExecutor(width) as threads:
            try:
                list(threads.map(lambda task: task(), tasks))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

    def _test_what_graphs_lack(self) -> None:
        findings, recording = self.tester.findings, self.recording
        for graph, checks in self.graphs.items():
            if not findings.blames_compiler():
                with self.ledger.attempt(graph.found_in.where, [Check.OUTPUTS], Reason.CALL_UNSUPPORTED):
                    checks.check_reuse(self.endings.last_words())
        for checks in self.graphs.values():
            # Whoever minifies has seen something fail, unless it is a test that has passed.
            if not (self.tester.every_stage or findings.first or self.target.has_passed):
                checks.run_the_other_stages()
        self.functions.check_random_calls()
        closing.enter_recording(self.ledger, recording)
        for graph in recording.graphs:
            closing.close_graph(self.tester, self.functions, graph, self.graphs.get(graph))
        closing.close_sites_without_graphs(self.ledger, recording)
        for site in recording.sites:  # a snapshot is passed over while the outbox is crowded
            if site.call.where not in recording.first_calls:
                self.ledger.omit(site.call.where, [Check.PYTHON_STATE], Reason.NO_SNAPSHOT)
        self.tester.look_for_rare_failures()

    # Concluding

    def _backends(self) -> set[str]:
        items: list[RecordedGraph | WholeCall] = [*self.recording.graphs, *self.recording.whole_calls.values()]
        return {item.template.settings.backend for item in items if isinstance(item.template, Case)}

    def wants_real_backends(self) -> bool:
        options = self.client.options
        return not options.device and any(backend in options.selected(backend) for backend in self._backends())

    @property
    def unseen_nan(self) -> events.CallRef | None:
        """Return the first call whose NaN became known only after its inputs were gone, as it does on a GPU."""
        return min((e.call for e in self.recording.others if isinstance(e, events.TurnedNonFinite)), default=None)

    def calls_that_were_missed(self) -> tuple[frozenset[int], str] | None:
        """Return the unrecorded calls that may be at fault, and the question that they would answer."""
        if self.endings.missed_call is not None:
            number = self.endings.missed_call
            return frozenset({number}), f"what happens in call {number + 1}, which was not in the sample"
        if unseen := self.unseen_nan:
            return frozenset({unseen.number}), f"whether eager too gives a NaN or an infinity in {unseen}"
        poisoned = min((checks.poisoned for checks in self.graphs.values() if checks.poisoned), default=None)
        if poisoned is None or (before := frozenset(range(max(poisoned.number - 4, 0), poisoned.number))) <= {
            call.call.number for _, call in self.recording.graph_calls()
        }:
            return None
        return before, f"whether the calls before {poisoned} made the NaN or infinity in its inputs"

    def conclude(self) -> Diagnosis:
        findings, recording, options = self.tester.findings, self.recording, self.client.options
        statuses = recording.statuses().values()
        if not (calls := recording.calls):
            raise CannotTest(self.endings.why_no_call())
        if any(status.disk_full for status in statuses) and not findings.first:
            raise CannotTest(FULL_DISK)
        for problem in self.launch.problems():
            self.ledger.omit_run(Reason.NOT_OBSERVED, problem)
        cost_checks = CostChecks(self.tester, recording)
        if options.reduce_for:
            return self._worst_cost(cost_checks, calls)
        incomplete = self.endings.judge_failure()
        compiles = any(is_compiling(stage) for backend in self._backends() for stage in options.selected(backend))
        if not findings.tested and (obstacle := self.ledger.obstacle):
            raise untestable(obstacle, self.ledger)
        templates = [call.template for call in recording.whole_calls.values() if isinstance(call.template, Case)]
        has_graphs = recording.graphs or any(template.settings.hides_its_graphs for template in templates)
        if compiles and not has_graphs and (why := why_compiler_is_off()):
            raise CannotTest(why)
        if not findings.tested or (
            compiles and not findings.blames_compiler() and not has_graphs and not findings.shows_in(EAGER)
        ):
            raise untestable(self._why_no_graph(), self.ledger)
        findings.notes[:0] = [event.text for event in recording.others if isinstance(event, events.Note)]
        if not findings.blames_compiler():
            self._note_limits(calls, incomplete)
        costs = []
        with self.ledger.attempt(WHOLE_RUN, [Check.COSTS]):
            costs = cost_checks.costs() if self.client.lists_costs else []
        return replace(
            findings.diagnosis(calls, sum(graph.was_called or bool(graph.calls) for graph in recording.graphs) or 1),
            incomplete=incomplete,
            opened=self._opened(),
            costs=costs,
            whole_call=self.functions.as_recorded(findings.first.position[0]) if findings.first else None,
            compile_times=cost_checks.compile_times(),
            coverage=replace(self.ledger.coverage(calls), inspection=self.tester.findings.inspection),
        )

    def _worst_cost(self, cost_checks: CostChecks, calls: int) -> Diagnosis:
        table, where = cost_checks.worst(Kind(self.client.options.reduce_for))
        ledger = Ledger()  # nothing else was to be tested
        ledger.passed(WHOLE_RUN, [Check.COSTS], None)
        if problem := self.ledger.obstacle or self.endings.early_end():
            ledger.omit_run(Reason.UNEXPLAINED, problem)
        for found in table.findings:
            ledger.found(WHOLE_RUN, found)
        return Diagnosis(table, where, calls, len(self.recording.graphs), opened=self._opened(), ledger=ledger)

    def _why_no_graph(self) -> str:
        if self.recording.raised:
            return RAISES_AS_EXPECTED
        graph_break, layer = self.recording.graph_break, self.recording.skipped_layer
        reason, advice = f" ({graph_break[1]})" if graph_break else "", "TORCH_LOGS=graph_breaks tells more."
        if layer and not graph_break:
            advice = f"This torch skips its own {layer} under module.compile(). Use torch.compile(module) instead."
        return f"Dynamo captured no graph{reason}, so nothing was compiled and nothing can be compared. {advice}"

    def _opened(self) -> set[Path]:
        return {Path(path) for sort in ("opened", "changed") for path in self.launch.noted(sort)}

    def _note_limits(self, calls: int, incomplete: str | None) -> None:
        findings, recording = self.tester.findings, self.recording
        if recording.event(events.Stopped):
            self.ledger.omit_run(Reason.ENDED_EARLY, f"calls after the first {calls} were not tested")
        if incomplete:
            self.ledger.omit_run(Reason.ENDED_EARLY, incomplete)
        if recording.graph_break:
            findings.note(
                f"the call at {recording.graph_break[0].where} has a graph break ({recording.graph_break[1]}); "
                "what Dynamo leaves out of its graphs runs uncompiled"
            )

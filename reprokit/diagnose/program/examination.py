"""Test the recordings of one run for divergences, as they come."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from reprokit.diagnose.costs.listing import CostChecks
from reprokit.diagnose.program import closing
from reprokit.diagnose.program.collective_checks import CollectiveChecks
from reprokit.diagnose.program.functions import Functions
from reprokit.diagnose.program.graphs import Graph, backend_comes_first
from reprokit.diagnose.program.recording import RAISES_AS_EXPECTED, RecordedGraph, WholeCall
from reprokit.diagnose.program.watching import WatchedRun
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.classification import Diagnosis
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import EAGER, Kind, is_compiling
from reprokit.model.reasons import Check, Reason
from reprokit.pool.client import MAX_JOBS
from reprokit.protocol import events
from reprokit.protocol.confinement import Confinement
from reprokit.protocol.environment import available_cores, available_memory, why_compiler_is_off
from reprokit.protocol.inbox import Plan
from reprokit.read.target import Target
from reprokit.report.ledger import WHOLE_RUN
from reprokit.report.report import untestable

_SECONDS_BETWEEN_ROUNDS = 2


class Examination(WatchedRun):
    def __init__(
        self,
        tester: Tester,
        target: Target,
        plan: Plan,
        is_second: bool = False,
        confinement: Confinement | None = None,
    ) -> None:
        super().__init__(tester, target, plan, is_second, confinement)
        self.functions = Functions(tester, self.recording)
        self.collectives = CollectiveChecks(tester, self.recording)
        self.graphs: dict[RecordedGraph, Graph] = {}
        self._waits_for_the_gpu = False
        self._last_round = 0.0

    def _test_meanwhile(self, has_hang: bool) -> None:
        is_due = time.monotonic() - self._last_round > _SECONDS_BETWEEN_ROUNDS
        if (has_hang or (is_due and self._has_room())) and self._test(final=False):
            self._last_round = time.monotonic()

    def _test_at_the_end(self) -> None:
        if events.BackwardSeen(is_compiled=True) in self.recording.others:
            for graph in self.recording.graphs:
                graph.presume_a_backward_pass()
        self._test(final=True)
        if self.endings.last_words() is None and not (self.target.live or self.target.repro):
            self._excuse_what_was_caught()
        self._test_what_graphs_lack()

    def _excuse_what_was_caught(self) -> None:
        """An error that eager raises too is the program's own affair, at a site whose other calls return."""
        findings = self.tester.findings
        working = {call.call.where for call in self.recording.whole_calls.values() if call.ended and not call.failure}
        for position in [entry.position for entry in findings.tested if entry.position[0].where in working]:
            findings.demote(position, lambda found: (found.stage, found.kind) == (EAGER, Kind.ERROR))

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

    def _test(self, final: bool) -> bool:
        """Test what is ready, graphs first since they explain whole calls. Tell whether there was anything."""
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
        is_hunting = self.tester.is_hunting
        for checks in self.graphs.values():
            if is_hunting and not findings.first:
                checks.run_the_other_stages()
        self.functions.check_random_calls()
        closing.enter_recording(self.ledger, recording)
        for graph in recording.graphs:
            backend_first = not is_hunting and backend_comes_first(
                self.client.options, graph, self._is_a_programs(graph)
            )
            closing.close_graph(self.tester, self.functions, graph, self.graphs.get(graph), backend_first)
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
        calls, cost_checks = self.account_for_the_calls(), CostChecks(self.tester, recording)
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
            opened=self.opened(),
            costs=costs,
            whole_call=self.functions.as_recorded(findings.first.position[0]) if findings.first else None,
            compile_times=cost_checks.compile_times(),
            coverage=replace(self.ledger.coverage(calls), inspection=self.tester.findings.inspection),
        )

    def _why_no_graph(self) -> str:
        if self.recording.raised:
            return RAISES_AS_EXPECTED
        graph_break, layer = self.recording.graph_break, self.recording.skipped_layer
        reason, advice = f" ({graph_break[1]})" if graph_break else "", "TORCH_LOGS=graph_breaks tells more."
        if layer and not graph_break:
            advice = f"This torch skips its own {layer} under module.compile(). Use torch.compile(module) instead."
        return f"Dynamo captured no graph{reason}, so nothing was compiled and nothing can be compared. {advice}"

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

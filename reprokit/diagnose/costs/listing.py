"""From a program's recordings to its costs, and from one cost to a case that shows it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from reprokit.diagnose.costs.counted import Counted, counted_costs
from reprokit.diagnose.costs.remedies import CallRemedies, advice, hint_for_graph, remedies_for
from reprokit.diagnose.ladder import classify, untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.program import explain
from reprokit.diagnose.program.recording import RecordedGraph, Recording, WholeCall
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.costs import COUNTED, MEASURED, NOT_TRIED, CompileTime, Cost, Goal, Measurement
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.graph import Location
from reprokit.model.outcome import COST, DYNAMO, EAGER, Kind, Outcome
from reprokit.model.reasons import Check, Omission, Reason
from reprokit.protocol import events

_MOST_REMEDIED = 4
_MEASURES = {Kind.COMPILE_TIME: "compile time", Kind.SLOW: "speed", Kind.MEMORY: "memory"}


@dataclass
class CostChecks:
    tester: Tester
    recording: Recording

    def costs(self) -> list[Cost]:
        counted = sorted(counted_costs(self.recording.cost_events), key=lambda each: each.cost.order)
        options, remedies = self.tester.client.options, CallRemedies(self.tester.client)
        promising = [each for each in counted if options.measures(each.cost.kind) and remedies_for(each)]
        costs = []
        for each in counted:
            cost = (
                replace(each.cost, hint=advice(Kind.RECOMPILE)) if each.guard and not each.cost.is_normal else each.cost
            )
            if not options.measures(cost.kind) and (untried := remedies_for(each)):
                cost = replace(cost, hint=f"{NOT_TRIED}{untried[0]}; --costs tests it.")
            elif each in promising[:_MOST_REMEDIED] and (history := self._history(each)):
                self.tester.progress.step(f"trying remedies for a {each.cost.kind.replace('_', ' ')}")
                hint = remedies.hint(replace(each, cost=cost), history[-1].case(history[:-1]))
                cost = replace(cost, hint=hint or cost.hint)
            costs.append(cost)
        for graph, kind in itertools.product(self.recording.graphs, MEASURED):
            if options.measures(kind) and (found := self._measured(graph, kind)):
                costs.append(self._as_cost(graph, *found))
        fine = [_MEASURES[kind] for kind in MEASURED if options.measures(kind) and kind not in {c.kind for c in costs}]
        if fine and self.recording.graphs and not self.tester.findings.ledger.obstacle:
            self.tester.findings.note(f"no graph is costly in {' or '.join(fine)}")
        return sorted(costs, key=lambda cost: cost.order)

    def compile_times(self) -> list[CompileTime]:
        graphs = [graph for graph in self.recording.graphs if self._phases(graph)]
        times = [CompileTime(_first_line(graph), _ops(graph), self._phases(graph)) for graph in graphs]
        return sorted(times, key=lambda time: -time.seconds)

    def _phases(self, graph: RecordedGraph) -> dict[str, float]:
        """Return the times of its slowest compilation."""
        by_compilation: dict[int, Counter[str]] = {}
        for event in self.recording.cost_events:
            if isinstance(event, events.PhasesTimed) and event.graph in graph.compilations:
                by_compilation.setdefault(event.graph, Counter()).update(event.seconds)
        return dict(max(by_compilation.values(), key=Counter.total, default={}))

    def _measured(self, graph: RecordedGraph, kind: Kind) -> tuple[Case, Measurement] | None:
        calls, client = [call for call in graph.calls if call.exact and not call.failure], self.tester.client
        ledger, where = self.tester.findings.ledger, graph.found_in.where
        self.tester.progress.step(f"measuring the {_MEASURES[kind]} of a graph of {_ops(graph)} ops")
        try:
            if not (calls and isinstance(graph.template, Case)):
                raise Unsupported(graph.template if isinstance(graph.template, str) else "no call of it was recorded")
            if graph.not_compiled_again:
                raise Unsupported(graph.not_compiled_again)
            case = apply_overrides(graph.case(calls[-1:]), client.options, graph.mutated).with_settings(goal=Goal(kind))
            measurement = client.measure(case)
        except Unsupported as error:
            why = Omission(Reason.UNSUPPORTED, f"a graph of the call at {where} was not measured: {error}")
            ledger.omit(where, [Check.COSTS], why)
            return None
        ledger.passed(where, [Check.COSTS], graph.found_in.key)
        return (case, measurement) if measurement.is_a_cost else None

    def _as_cost(self, graph: RecordedGraph, case: Case, measurement: Measurement) -> Cost:
        assert case.settings.goal
        kind, text, phases = case.settings.goal.kind, measurement.text, self._phases(graph)
        if kind is Kind.COMPILE_TIME and phases:
            text += f"; in the program, most of it went to {max(phases, key=phases.__getitem__)}"
        grows, hint = "grows" in text, hint_for_graph(self.tester.client, case, measurement)
        seconds = sum(phases.values()) if kind is Kind.COMPILE_TIME else 0
        message = f"a graph of {case.program.ops} ops: {text}"
        return Cost(kind, "growth" if grows else "graph", message, _first_line(graph), 1, hint, seconds, grows)

    def _history(self, counted: Counted) -> list[WholeCall]:
        """Return recorded calls that meet the cost, the last of them as often as a repro is to."""
        whole_calls, wanted = self.recording.whole_calls, counted.goal.at_least if counted.goal else 1
        met = [call for ref in dict.fromkeys(counted.calls) if (call := whole_calls.get(ref)) and call.is_replayable]
        history = explain.history_of(met[:wanted][-1], whole_calls.values()) if met else []
        return history[-1:] if counted.cost.kind is Kind.GRAPH_BREAK else [call for call in history if call.compiled]

    # For minify --for

    def worst(self, kind: Kind) -> tuple[Classification, str | None]:
        """Return the table of a case with the worst cost of this kind that can be reduced, and its call."""
        client = self.tester.client
        counted = [each for each in counted_costs(self.recording.cost_events) if each.cost.kind is kind]
        counted.sort(key=lambda each: each.cost.order)
        for where, case in self._cases(kind, counted):
            try:
                if (table := classify(client, case)).verdict and table.verdict.stage == COST:
                    return table, where
            except Unsupported:
                continue
        if counted:
            raise CannotTest(f"this cost does not show outside the program: {counted[0].cost.message}.")
        return untested(client, None, DYNAMO).with_outcome(Outcome(EAGER, "ok")).with_outcome(Outcome(COST, "ok")), None

    def _cases(self, kind: Kind, counted: list[Counted]) -> Iterator[tuple[str, Case]]:
        if kind not in COUNTED:
            found = [(graph, *shown) for graph in self.recording.graphs if (shown := self._measured(graph, kind))]
            yield from (
                (str(graph.found_in), case) for graph, case, _ in sorted(found, key=lambda each: -each[2].value)
            )
            return
        for each in counted[:_MOST_REMEDIED]:
            if history := self._history(each):
                whole = history[-1].case(history[:-1])
                inner, outermost = explain.functions(self.tester, whole)
                for case in itertools.chain(inner, explain.scenarios(self.tester, history, whole), outermost):
                    case = apply_overrides(case, self.tester.client.options).with_settings(
                        goal=each.goal, backward=False
                    )
                    alone = case.with_settings(backend=DYNAMO, backend_code=None, mode=None, options={})
                    yield from ((str(history[-1].call), variant) for variant in (alone, case)[: 1 + bool(each.guard)])


def _ops(graph: RecordedGraph) -> int:
    return graph.template.program.ops if isinstance(graph.template, Case) else 0


def _first_line(graph: RecordedGraph) -> Location | None:
    nodes = graph.template.graph.nodes if isinstance(graph.template, Case) else ()
    return next((node.location for node in nodes if node.location), None)

"""Test a recorded graph: its first calls down the ladder, and every recorded call against what it really gave."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from reprokit.diagnose.ladder import propagated, untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.program.coverage import Ledger
from reprokit.diagnose.program.explain import bare_finding, between_collectives, first_that_shows, variants_of_graph
from reprokit.diagnose.program.recording import GraphCall, RecordedGraph
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import DYNAMO, EAGER, INDUCTOR, Divergence, Kind, Outcome, ladder, uses_dynamo
from reprokit.model.tensors import Filled
from reprokit.pool.client import Query
from reprokit.protocol.events import CallRef
from reprokit.protocol.replay_jobs import Compared, CompareWithEager
from reprokit.protocol.sampling import FIRST_CALLS

if TYPE_CHECKING:
    from reprokit.diagnose.program.call_checks import CallChecks

_COPYING_ERRORS = (
    "NameError",
    "UnboundLocalError",
    "AttributeError",
    "TypeError",
    "ImportError",
    "ModuleNotFoundError",
)
_IN_RESULTS = (Kind.CRASH, Kind.ERROR, Kind.VALUES, Kind.GRADIENTS)
_BATCH = 64
_SECONDS_TO_NEXT_CALL = 2
_LATEST = 8  # of the calls that need a compilation to be compared, where not all are wanted
_CLEAR = 3  # times what rounding explains. A difference that no worker confirms must be this large.


@dataclass
class GraphChecks:
    tester: Tester
    graph: RecordedGraph
    ledger: Ledger
    whole_calls: CallChecks
    is_compared: bool = False
    is_at_fault: bool = False
    unsupported: str | None = None  # why it does not go down the ladder
    poisoned: CallRef | None = None  # the first call that got a NaN or an infinity and passed it on
    _laddered: frozenset[int] | None = None  # the outputs with cotangents, when it last went down the ladder
    _follows_peer: bool = False  # another rank's graph went down the ladder in its place
    _compiled_for: set[str] = field(default_factory=set)  # the specializations that workers have compiled
    _to_compile: list[GraphCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.unsupported = self.graph.not_compiled_again

    def has_work(self, final: bool) -> bool:
        ready = self._ready(final)
        if self._laddered is None:  # its first calls go together, unless something is wrong
            return len(ready) >= (1 if final else FIRST_CALLS) or any(call.failure for call in ready) or _is_old(ready)
        return bool(ready) or (final and (bool(self._to_compile) or self._laddered != self.graph.reached))

    def _ready(self, final: bool) -> list[GraphCall]:
        return [call for call in self.graph.calls if not call.tested and (final or call.is_settled)]

    def check(self, final: bool) -> None:
        ready = self._ready(final)
        for call in ready:
            call.tested = True
        if not self.is_at_fault and self._laddered != self.graph.reached:
            self._laddered = frozenset(self.graph.reached)
            first = [c for c in self.graph.calls[:FIRST_CALLS] if c.tested and (c.exact or c.failure)]
            self._compiled_for.update(map(self._specialization, first))
            self._follows_peer = self._is_like_a_peers(first)
            self._down_the_ladder([] if self._follows_peer else first, True)
        for call in (call for call in ready if call.index == 0 and call.exact and not call.failure):
            # Dynamo compiled the graph again, as for a new shape, and the compiler may have taken another way.
            if not self.is_at_fault and (specialization := self._specialization(call)) not in self._compiled_for:
                self._compiled_for.add(specialization)
                self._down_the_ladder([call], False)
        for start in range(0, len(ready), _BATCH):
            self._compare([call for call in ready[start : start + _BATCH] if not call.failure])
            self._compile_waiting_calls(final=False)
        self._compile_waiting_calls(final)
        for call in ready:
            if call.failure and not self.is_at_fault:
                self._explain(call, replace(call.failure, stage=self._stage))

    @property
    def _stage(self) -> str:
        assert isinstance(self.graph.template, Case)
        return self.graph.template.settings.backend if self.graph.runs_backend else DYNAMO

    def _specialization(self, call: GraphCall) -> str:
        """Return a digest of all that a compilation knows of a call, which leaves out the tensors' values."""
        return self.graph.case([call]).map_tensors(lambda _, tensor: replace(tensor, data=Filled(0))).digest

    def _is_like_a_peers(self, calls: list[GraphCall]) -> bool:
        """Tell whether another rank has had the same graph and shapes. Then this one's real results are enough."""
        if not (calls and (world := (case := self.graph.case(calls[:1])).settings.world)):
            return False
        blank = case.map_tensors(lambda _, tensor: replace(tensor, data=Filled(0), device="any"))
        is_first = self.tester.is_new(blank.with_settings(world=replace(world, rank=0)))
        return not is_first and all(call.real for call in calls)

    def _add(self, call: GraphCall, table: Classification) -> None:
        self.tester.findings.add(call.position, str(call.call), table)
        self.graph.suspected_costs.update(kind for outcome in table.outcomes for kind in outcome.suspected_costs)
        self.is_at_fault |= table.blames_compiler or bool(table.verdict and table.verdict.stage == EAGER)

    def _compared(self, call: GraphCall) -> None:
        self.is_compared = True
        self.ledger.compared(call.call)

    # In workers' own compilations

    def _down_the_ladder(self, calls: list[GraphCall], is_first: bool) -> None:
        if not calls or self.unsupported:
            return
        recorded = self.graph.case(calls)
        try:
            if self.tester.is_new(recorded):
                table = self._classify(recorded, calls, is_first)
                if table.verdict and table.case and table.case.uses_private_calls:
                    table = self.whole_calls.in_public_terms(calls[0].call, table)
                self._add(calls[min(table.verdict.call, len(calls) - 1) if table.verdict else 0], table)
            for call in calls:
                self._compared(call)
        except Unsupported as error:
            self.unsupported = str(error)

    def _classify(self, recorded: Case, calls: list[GraphCall], is_first: bool) -> Classification:
        client, failed = self.tester.client, any(call.failure for call in calls)
        case = apply_overrides(recorded, client.options, self.graph.mutated)
        if case.uses_cuda and not client.has_gpu:
            return propagated(client, case)
        eager = client.run(case, EAGER)
        if eager.divergence and not failed and case.digest != recorded.digest:
            raise CannotTest(f"with --device or --backward as given, the model fails in eager: {eager.message}")
        query = Query(exact=calls[0].index == 0)
        if is_first or eager.divergence or not self.graph.runs_backend:
            table = self.tester.down_the_ladder(case, eager)
        elif (last := client.run(case, self._stage, eager, query)).divergences or last.has_suspects:
            table = self.tester.classify(case)
        else:
            table = untested(client, None, self._stage).with_outcome(eager).with_outcome(last)
        if eager.divergence and not failed and not table.blames_compiler:
            raise Unsupported(f"its graph does not run outside the script ({eager.message})")
        if table.verdict and uses_dynamo(table.verdict.stage) and case.digest == recorded.digest:
            self._refuse_artefact(table, failed)
            self._note_if_spared(table, calls)
        return table

    def _refuse_artefact(self, table: Classification, really_failed: bool) -> None:
        """A case can fail for being a copy. That is not the user's bug."""
        case, verdict = table.case, table.verdict
        assert verdict
        retraced = next((o for o in table.outcomes if o.stage == DYNAMO), Outcome(DYNAMO, "skipped"))
        if case and retraced.status == "skipped" and verdict.kind == Kind.ERROR:
            retraced = self.tester.client.run(case, DYNAMO, table.outcome(EAGER))
        if retraced.divergence and retraced.divergence.kind != Kind.MISSING_ERROR:  # in the program, Dynamo made it
            raise Unsupported(f"Dynamo cannot trace its own graph again ({retraced.message})")
        is_users = verdict.stage not in ladder(INDUCTOR)
        if verdict.exception in _COPYING_ERRORS and is_users and self.graph.runs_backend and not really_failed:
            raise Unsupported(f"its backend does not work when copied into a repro ({verdict.message})")

    def _compile_waiting_calls(self, final: bool) -> None:
        """Compare the calls whose real results cannot be, with those of a compilation that draws eager's numbers."""
        waiting, wants_all = self._to_compile, self.tester.client.options.every_call or not self.graph.runs_backend
        if not wants_all and not any(call.turned_non_finite for call in waiting):
            del waiting[:-_LATEST]
            if not final:
                return
        if final or len(waiting) >= _BATCH or any(call.turned_non_finite for call in waiting):
            self._to_compile = []
            if not self.is_at_fault:
                self._down_the_ladder(waiting, False)

    def calls_in_use(self) -> list[GraphCall]:
        return self._to_compile

    # Against the real results

    def _against_eager(self, calls: list[GraphCall]) -> dict[GraphCall, Compared]:
        """Compare the real results of the calls that have them."""
        client, real = self.tester.client, {call: call.real for call in calls if call.real}
        if not real:
            return {}
        case = self.graph.case(list(real)).with_settings(backward=False, no_gradient=())
        run = replace(client.stage_run(case), stage=self._stage, rtol=client.options.rtol, atol=client.options.atol)
        run = replace(run, exchanges=tuple(call.exchanges for call in real))
        results = [replace(r, cotangents={}) if client.options.backward is False else r for r in real.values()]
        try:
            compared = client.case_job(case, CompareWithEager(run, tuple(results))) or []
        except Unsupported as error:
            compared = [Compared(doubt=str(error))] * len(real)
        return dict(zip(real, compared, strict=False))

    def _note_if_spared(self, table: Classification, calls: list[GraphCall]) -> None:
        """A replay lacks some of what protects a program, so say if the program itself did not meet the fault."""
        verdict, findings = table.verdict, self.tester.findings
        if not (verdict and table.case and verdict.kind in _IN_RESULTS and verdict.call < len(calls)):
            return
        call, is_cut = calls[verdict.call], table.case.digest in findings.cut_from
        backend_fails = any(outcome.stage == self._stage and outcome.divergence for outcome in table.outcomes)
        if is_cut or not (self.graph.runs_backend and backend_fails and call.real):
            return
        if verdict.phase != "forward" and not call.real.cotangents:
            return
        answer = self._against_eager([call]).get(call)
        if answer and not (answer.divergences or answer.doubt or answer.excused):
            findings.note(
                f"in your own run, {call.call} agreed with eager. The fault may be rare or need other gradients, "
                "or a cache or a patch of torch that replays lack keeps it away"
            )

    def _compare(self, calls: list[GraphCall]) -> None:
        first = self.graph.calls[:FIRST_CALLS]
        answers = {} if self.is_at_fault else self._against_eager(calls)
        for call in calls:
            answer = answers.get(call, Compared(doubt="its result was not recorded"))
            if self.is_at_fault:
                self.ledger.left_out(call.call, "its graph was already found at fault")
            elif answer.doubt:
                self.ledger.left_out(call.call, answer.doubt)
                if (self._follows_peer or call not in first) and call.exact:
                    self._to_compile.append(call)
            else:
                self._compared(call)
                call.turns = answer.turns
            if not self.is_at_fault:
                self._act_on(call, answer)

    def _act_on(self, call: GraphCall, answer: Compared) -> None:
        findings = self.tester.findings
        if answer.excused:
            findings.doubt_rounding(str(call.call), self._stage, answer.excused)
        if answer.makes_nan and not any("--nan" in note for note in findings.notes):
            findings.note(
                f"{call.call} gives NaN in eager too, so that is not the compiler's fault; --nan finds the op"
            )
        if answer.has_non_finite_inputs and call.turned_non_finite:
            self.poisoned = self.poisoned or call.call
        known = {d.signature for entry in list(findings.tested) for d in entry.table.findings if d.is_warning}
        new = [divergence for divergence in answer.divergences if divergence.signature not in known]
        if new and self.tester.is_new(self.graph.case([call]).with_settings(seed=-1)):
            self._explain(call, *new)

    def _explain(self, call: GraphCall, seen: Divergence, *more: Divergence) -> None:
        tester = self.tester
        tester.progress.step(f"{call.call} diverges; looking for a case that shows it alone")
        cases = chain(
            variants_of_graph(self.graph, call, seen), between_collectives(tester, self.graph.case([call]), call)
        )
        table = None if self.unsupported else first_that_shows(tester, cases, seen)
        if not (table and table.verdict) and call.failure and not self.unsupported:
            table = first_that_shows(tester, [self.graph.case([call])], replace(seen, stage=EAGER), eager_fails=True)
        if not (table and table.verdict) and not seen.is_warning:
            table = self.whole_calls.explain(call.call, seen)
        if table and table.verdict:
            self._add(call, table)
        elif call.failure and seen.phase == "forward" and not call.is_presumed:
            self._add(call, bare_finding(tester, self._stage, seen))
        elif not call.failure and not seen.is_warning:
            self._report_unconfirmed(call, seen, *more)

    def _report_unconfirmed(self, call: GraphCall, seen: Divergence, *more: Divergence) -> None:
        """An operator of the user's may have its own state, and memory may be shared in ways that no case keeps."""
        assert isinstance(self.graph.template, Case)
        if self.graph.template.graph.has_foreign_ops or seen.kind == Kind.ALIASING or 0 < seen.severity < _CLEAR:
            self.tester.findings.note(
                f"{call.call} differs from its replay, but not when compiled anew ({seen.message})"
            )
        else:
            self._add(call, bare_finding(self.tester, self._stage, seen, *more))

    def check_reuse(self, was_refused: bool) -> None:
        """Test a graph that returns the same memory twice. With CUDA graphs that is a fault only if torch says so."""
        calls = [call for call in self.graph.calls if call.exact][:1]
        if self.is_at_fault or self.unsupported or not (calls and (self.graph.reuses_outputs or was_refused)):
            return
        case = self.graph.case(calls).with_settings(keeps_outputs=True, backward=False, no_gradient=())
        found = self.tester.run(case, self._stage)
        if found and (was_refused or found.kind != Kind.ERROR):
            self._add(calls[0], self.tester.classify(case))


def _is_old(calls: list[GraphCall]) -> bool:
    return any(call.ended and time.monotonic() - call.ended > _SECONDS_TO_NEXT_CALL for call in calls)

"""A recorded graph as a subject of the checks. Its first calls also go down the ladder."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import TYPE_CHECKING

from reprokit.diagnose.ladder import propagated, untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.program.ahead import Task
from reprokit.diagnose.program.checks import Subject
from reprokit.diagnose.program.explain import bare_finding, between_collectives, first_that_shows, variants_of_graph
from reprokit.diagnose.program.recording import GraphCall, RecordedGraph
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case, Settings
from reprokit.model.classification import Classification
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.margins import Margin
from reprokit.model.options import Options
from reprokit.model.outcome import (
    DYNAMO,
    EAGER,
    INDUCTOR,
    NUMERIC_KINDS,
    Divergence,
    Kind,
    Outcome,
    is_compiling,
    ladder,
    uses_dynamo,
)
from reprokit.model.random_ops import without_random_ops
from reprokit.model.reasons import IN_WORKERS, RESULTS, Check, Omission, Reason
from reprokit.model.tensors import Filled
from reprokit.pool.client import Query
from reprokit.pool.recorder import ValueRecorder
from reprokit.protocol.events import CallRef
from reprokit.protocol.jobs import StageRun
from reprokit.protocol.replay_jobs import Compared
from reprokit.protocol.sampling import FIRST_CALLS

if TYPE_CHECKING:
    from reprokit.diagnose.program.functions import Functions

_COPYING_ERRORS = (
    "NameError",
    "UnboundLocalError",
    "AttributeError",
    "TypeError",
    "ImportError",
    "ModuleNotFoundError",
)
_IN_RESULTS = (Kind.CRASH, Kind.ERROR, Kind.VALUES, Kind.GRADIENTS)
_MAY_BE_A_WORKERS_OWN = (Kind.CRASH, Kind.ERROR, Kind.TIMEOUT, Kind.ALIASING)
_BATCH = 64
_SECONDS_TO_NEXT_CALL = 2
_LATEST = 8  # of the calls that need a compilation to be compared, where not all are wanted


def backend_comes_first(options: Options, graph: RecordedGraph, is_a_program: bool) -> bool:
    """Tell whether the other stages only run to classify what the program's own backend gets wrong."""
    return is_a_program and graph.runs_backend and not (options.stages or options.judge)


class Graph(Subject[GraphCall]):
    checks, if_unsupported = (Check.OUTPUTS, Check.MUTATION), Reason.CALL_UNSUPPORTED

    def __init__(self, tester: Tester, graph: RecordedGraph, functions: Functions, is_a_program: bool) -> None:
        super().__init__(tester, functions.ahead)
        self.graph, self.functions, self._is_a_program = graph, functions, is_a_program
        self.unsupported = graph.not_compiled_again  # why it does not go down the ladder
        self.poisoned: CallRef | None = None  # the first call that got a NaN or an infinity and passed it on
        self.has_results = False  # some real ones were compared, or there is a planned reason why none can be
        self.was_compared = False
        self.was_passed_over = False  # for another graph's failure
        self.sites_with_backward: set[str] = set()
        self.is_like_another = False  # which went down the ladder in its place
        self.why_no_results = ""
        self.tables: list[Classification] = []  # of its ways down the ladder, without their cases
        self._at_fault: list[tuple[GraphCall, Divergence]] = []
        self._laddered: frozenset[int] | None = None  # the outputs with cotangents, when it last went down the ladder
        self._on_the_ladder: list[GraphCall] = []  # of its first calls
        self._has_varied = False  # the real results of those show what a compiler has baked in
        self._is_mentioned = False
        self._compiled_for: set[str] = set()  # the specializations that workers have compiled
        self._to_compile: list[GraphCall] = []
        self._backend_comes_first = backend_comes_first(self.client.options, graph, is_a_program)

    @property
    def is_at_fault(self) -> bool:
        return bool(self._at_fault)

    def has_work(self, final: bool) -> bool:
        ready = self._ready(final)
        if self._laddered is None:  # its first calls go together, unless something is wrong
            has_paused = len(ready) == len(self.graph.calls) and _is_old(ready[-1:])
            return len(ready) >= (1 if final else FIRST_CALLS) or any(call.failure for call in ready) or has_paused
        return bool(ready) or (final and (bool(self._to_compile) or self._laddered != self.graph.reached))

    def _ready(self, final: bool) -> list[GraphCall]:
        return [call for call in self.graph.calls if not call.tested and (final or call.is_settled)]

    def questions(self) -> Iterator[Task]:
        return self.comparisons([call for call in self._ready(final=True) if not call.failure])

    def jobs(self) -> int:
        """Return how many queries about it can run side by side. On a GPU, an eager run tells what one takes."""
        case = self._as_asked(self.graph.case(self.graph.calls[:1]))
        is_measured = case.uses_cuda and self.client.has_gpu and not self.unsupported
        return self.client.jobs_for(case, self.ahead.run(case, EAGER) if is_measured else None)

    def check_what_is_ready(self, final: bool) -> None:
        ready = self._ready(final)
        for call in ready:
            call.tested = True
        self.sites_with_backward.update(call.call.where for call in ready if call.cotangents)
        if not self.is_at_fault and self._laddered != self.graph.reached:
            self._laddered = frozenset(self.graph.reached)
            first = [c for c in self.graph.calls[:FIRST_CALLS] if c.tested and (c.exact or c.failure)]
            self._compiled_for.update(map(self._specialization, first))
            self.is_like_another = self._is_like_a_peers(first) or self._was_examined(first)
            self._on_the_ladder = [] if self.is_like_another else self._without_repeats(first)
            self._down_the_ladder(self._on_the_ladder, True)
        for call in (call for call in ready if call.index == 0 and call.exact and not call.failure):
            # Dynamo compiled the graph again, as for a new shape, and the compiler may have taken another way.
            if not self.is_at_fault and (specialization := self._specialization(call)) not in self._compiled_for:
                self._compiled_for.add(specialization)
                self._down_the_ladder([call], False)
        self.check([call for call in ready if not call.failure])
        self._compile_waiting_calls(final)
        self.check([call for call in ready if call.failure])

    def mention_what_differs(self, final: bool) -> None:
        """Another graph's failure is being reduced, so only look at the real results of one call."""
        ready = self._ready(final)
        for call in ready:
            call.tested = True
        self.was_passed_over = True
        if ready and not (self._is_mentioned or self.is_at_fault):
            self._is_mentioned, call = True, ready[0]
            answer = self.against_eager([call]).get(call) or Compared()
            for found in filter(None, [call.failure, *(d for d in answer.divergences if not d.is_warning)]):
                self.findings.note(f"{call.call} fails too, and was not reduced: {found.kind}: {found.message}")

    def _without_repeats(self, calls: list[GraphCall]) -> list[GraphCall]:
        """Of calls that differ only in their values, the first will do if the real results of all can be compared."""
        if self._backend_comes_first and self._has_real_results(calls):
            firsts = {self._specialization(call): call for call in reversed(calls)}
            self._has_varied = len(self.graph.case(calls).distinct_calls) > 1
            return [call for call in calls if call in firsts.values()]
        return calls

    def _has_real_results(self, calls: list[GraphCall]) -> bool:
        """Tell whether the program's own results of these calls will show all that a worker's would."""
        if self.client.other_side or (self.client.options.backward and not self.graph.reached):
            return False
        reals = (None if call.is_disturbed else call.real for call in calls)
        return all(real and not real.seen.uses_rng and (real.cotangents or not self.graph.reached) for real in reals)

    def _was_examined(self, calls: list[GraphCall]) -> bool:
        """Tell whether an earlier test has had the same graph and shapes. Then this one's real results are enough."""
        if (examined := self.tester.examined) is None or not calls:
            return False
        is_known = (digests := set(map(self._specialization, calls))) <= examined
        examined |= digests
        return is_known and self._has_real_results(calls)

    def backend(self, call: GraphCall) -> str:
        return self._stage

    def settings(self, call: GraphCall) -> Settings:
        return self.graph.case([call]).settings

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

    def add(self, call: GraphCall, table: Classification) -> None:
        super().add(call, table)
        if table.verdict and (table.blames_compiler or table.verdict.stage == EAGER):
            if table.verdict.kind in NUMERIC_KINDS and not any(other.failure for other in self.graph.calls):
                for earlier, _ in self._at_fault:  # the program has met this one, and not those
                    self.findings.demote(earlier.position, lambda found: found.kind in _MAY_BE_A_WORKERS_OWN)
            self._at_fault.append((call, table.verdict))

    def is_settled(self, call: GraphCall) -> bool:
        """A worker's finding of another sort leaves open whether the real values are wrong."""
        is_decided = call.failure or not (call.real and self.graph.runs_backend)
        return any(is_decided or found.kind not in _MAY_BE_A_WORKERS_OWN for _, found in self._at_fault)

    # In workers' own compilations

    def run_the_other_stages(self) -> None:
        """Take the first calls down the whole ladder, if only the program's backend has run them so far."""
        if self._backend_comes_first and self.tables:
            self._backend_comes_first = False
            self._down_the_ladder([call for call in self.graph.calls[:FIRST_CALLS] if call.exact], True, again=True)

    def _down_the_ladder(self, calls: list[GraphCall], is_first: bool, again: bool = False) -> None:
        if not calls or self.unsupported:
            return
        recorded, where = self.graph.case(calls), calls[0].call.where
        with self.ledger.attempt(where, IN_WORKERS):
            try:
                table = self._classify(recorded, calls, is_first) if again or self.tester.is_new(recorded) else None
            except Unsupported as error:
                self.unsupported = str(error)
                return
            if table is None:
                self.is_like_another = True
                return
            if table.verdict and table.case and table.case.uses_private_calls:
                table = self.functions.in_public_terms(calls[0].call, table)
            self.add(calls[min(table.verdict.call, len(calls) - 1) if table.verdict else 0], table)
            self.tables.append(replace(table, case=None))
            asked = self.client.options.backward
            invents_gradients = asked or (asked is None and self.graph.reached and not self.sites_with_backward)
            for call in calls:
                self.ledger.enter_stages(call.call.where, table, call.call.key)
                if invents_gradients and any(is_compiling(o.stage) and o.status == "ok" for o in table.outcomes):
                    self.ledger.passed(call.call.where, [Check.GRADIENTS], call.call.key)

    def _as_asked(self, recorded: Case) -> Case:
        case, other_side = apply_overrides(recorded, self.client.options, self.graph.mutated), self.client.other_side
        if not (other_side and other_side.device):
            return case
        if (steady := without_random_ops(case, ValueRecorder(self.client))) is not case:
            self.findings.note(
                f"another device draws other random numbers, so the stages of the call at {self.graph.found_in.where} "
                "ran without dropout and other random ops; a run without --against tests those"
            )
        return steady

    def _classify(self, recorded: Case, calls: list[GraphCall], is_first: bool) -> Classification:
        client, failed = self.tester.client, any(call.failure for call in calls)
        case = self._as_asked(recorded)
        if case.uses_cuda and not client.has_gpu:
            return propagated(client, case)
        eager = self.ahead.run(case, EAGER)
        if eager.divergence and eager.divergence.is_between_sides:
            return untested(client, case, self._stage).with_outcome(eager)
        if eager.divergence and not failed and case.digest != recorded.digest:
            raise CannotTest(f"with --device or --backward as given, the model fails in eager: {eager.message}")
        generated = tuple(each for number in {call.graph for call in calls} for each in self.graph.code.get(number, ()))
        query = Query(exact=calls[0].index == 0)
        if is_as_it_ran := self._backend_comes_first and not failed:
            query = replace(query, code=generated, has_real_results=self._has_real_results(calls))
        if is_first and self._has_varied:
            table = self.tester.classify(case, eager, query if is_as_it_ran else None)
        elif is_first or eager.divergence or not self.graph.runs_backend:
            table = self.tester.down_the_ladder(case, eager, query if is_as_it_ran else None)
        elif (last := client.run(case, self._stage, eager, query)).divergences or last.has_suspects:
            table = self.tester.classify(case)
        else:
            table = untested(client, None, self._stage).with_outcome(eager).with_outcome(last)
        if eager.divergence and not failed and not table.blames_compiler:
            raise Unsupported(f"its graph does not run outside the script ({eager.message})")
        if (left_out := self.functions.recording.setting_left_out) and not table.verdict and self.graph.runs_backend:
            raise Unsupported(left_out)
        graph_break = next(filter(None, (outcome.graph_break for outcome in table.outcomes)), None)
        if graph_break and all(found.is_warning for found in table.findings):  # some of its ops ran uncompiled
            raise Unsupported(f"Dynamo cannot trace its own graph again ({graph_break})")
        is_ours = table.verdict and not table.verdict.is_between_sides
        if table.verdict and is_ours and uses_dynamo(table.verdict.stage) and case.digest == recorded.digest:
            self._refuse_artefact(table, failed)
            self._note_if_spared(table, calls)
            table = table if failed else self._with_other_backends_as_warnings(table)
        return table

    def _with_other_backends_as_warnings(self, table: Classification) -> Classification:
        """Where the program's own backend is right, a fault of an earlier stage does not affect its run."""
        own = table.outcome(self._stage) if self._is_a_program and self.graph.runs_backend else None
        if not own or own.status == "skipped" or not all(found.is_warning for found in own.divergences):
            return table
        if table.case and table.case.digest in self.findings.cut_from:
            return table
        return table.as_latent(lambda found: uses_dynamo(found.stage) and not self.client.options.asks_for(found.stage))

    def _refuse_artefact(self, table: Classification, really_failed: bool) -> None:
        """A case can fail for being a copy. That is not the user's bug."""
        case, verdict = table.case, table.verdict
        assert verdict
        retraced = next((o for o in table.outcomes if o.stage == DYNAMO), Outcome(DYNAMO, "skipped"))
        if case and retraced.status == "skipped" and verdict.kind == Kind.ERROR:
            retraced = self.tester.client.run(case, DYNAMO, table.outcome(EAGER))
        if retraced.divergence and retraced.divergence.kind != Kind.MISSING_ERROR:  # in the program, Dynamo made it
            raise Unsupported(f"Dynamo cannot trace its own graph again ({retraced.message})")
        if self.graph.is_direct and verdict.kind == Kind.ERROR and not really_failed:
            raise Unsupported(
                f"its graph fails under torch.compile, though not as your program compiles it ({verdict.message})"
            )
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
            for start in range(0, len(waiting), _BATCH):
                self._down_the_ladder([] if self.is_at_fault else waiting[start : start + _BATCH], False)

    def calls_in_use(self) -> list[GraphCall]:
        return self._to_compile

    # Against the real results

    def replays(self, calls: list[GraphCall]) -> Iterator[tuple[list[GraphCall], Case, StageRun]]:
        for _, alike in groupby(calls, lambda call: call.setup):
            case = self.graph.case(group := list(alike)).with_settings(backward=False, no_gradient=())
            exchanges = tuple(call.exchanges for call in group)
            yield group, case, replace(self.client.stage_run(case), stage=self._stage, exchanges=exchanges)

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
        answer = self.against_eager([call]).get(call)
        if answer and not (answer.divergences or answer.omission or answer.excused):
            findings.note(
                f"in your own run, {call.call} agreed with eager. The fault may be rare or need other gradients, "
                "or a cache or a patch of torch keeps it away there"
            )

    def take_in(self, call: GraphCall, answer: Compared) -> list[Divergence]:
        findings, omission = self.findings, answer.omission
        forward = tuple(divergence for divergence in answer.divergences if divergence.kind is not Kind.GRADIENTS)
        if call.is_disturbed and forward != answer.divergences:
            answer = replace(answer, divergences=forward, has_gradients=False)
            self._to_compile += [] if call in self._on_the_ladder else [call]
        if omission and omission.reason is Reason.RANDOM_NUMBERS:
            findings.note(
                f"a graph of the call at {call.call.where} draws other random numbers than eager, as dropout does, so "
                "its real values cannot be compared; it is compiled again with fallback_random for that"
            )
        if omission:
            self.why_no_results = omission.text
            self.omit(call, replace(omission, message="") if omission.reason.is_of_single_calls else omission)
            self.omit(call, omission.reason, [Check.GRADIENTS] if call.cotangents else [])
            if call not in self._on_the_ladder and call.exact:
                self._to_compile.append(call)
        elif not answer.is_contended:
            call.turns, self.was_compared = answer.turns, True
            if self.client.other_side and call not in self.graph.calls[:FIRST_CALLS]:
                self._to_compile.append(call)
            self.ledger.passed(call.call.where, RESULTS if answer.has_gradients else self.checks, call.call.key)
        self.has_results |= omission.reason.is_planned if omission else not answer.is_contended
        if answer.makes_nan and not any("--nan" in note for note in findings.notes):
            findings.note(
                f"{call.call} gives NaN in eager too, so that is not the compiler's fault; --nan finds the op"
            )
        if answer.has_non_finite_inputs and call.turned_non_finite:
            self.poisoned = self.poisoned or call.call
        known = {d.signature for entry in list(findings.tested) for d in entry.table.findings if d.is_about_strides}
        new = [divergence for divergence in answer.divergences if divergence.signature not in known]
        if self.is_at_fault:
            new = [divergence for divergence in new if divergence.kind in NUMERIC_KINDS]
        return new if new and self.tester.is_new(self.graph.case([call]).with_settings(seed=-1)) else []

    def case_showing(self, call: GraphCall, seen: Divergence) -> Classification | None:
        tester = self.tester
        tester.progress.step(f"{call.call} differs from eager; trying its graph alone")
        cases = chain(
            variants_of_graph(self.graph, call, seen), between_collectives(tester, self.graph.case([call]), call)
        )
        table = None if self.unsupported else first_that_shows(tester, cases, seen)
        if not (table and table.verdict) and call.failure and not self.unsupported:
            table = first_that_shows(tester, [self.graph.case([call])], replace(seen, stage=EAGER), eager_fails=True)
        if not (table and table.verdict) and not seen.is_about_strides:
            table = self.functions.explain(call.call, seen)
        return table if table and table.verdict else None

    def explain_failure(self, call: GraphCall, failure: Divergence) -> Classification | None:
        seen = replace(failure, stage=self._stage)
        is_sure = seen.phase == "forward" and not call.is_presumed
        return self.case_showing(call, seen) or (bare_finding(self.tester, self._stage, seen) if is_sure else None)

    def excuse(self, call: GraphCall, seen: Divergence) -> Omission | None:
        """Memory may be shared in ways that no case keeps, and a small difference may be rounding after all."""
        if seen.kind == Kind.ALIASING or seen.is_about_strides or 0 < seen.severity < Margin.UNCONFIRMED:
            text = f"{call.call} differs from eager in your run, but not when it is compiled anew ({seen.message})"
            return Omission(Reason.CALL_UNSUPPORTED, "" if seen.is_about_strides else text)
        return None

    def check_reuse(self, last_words: str | None) -> None:
        """Test a graph that returns the same memory twice, or whose earlier results the program may have failed on.

        With CUDA graphs that is a fault only if it is what the program has met: `last_words` are those of its failure.
        """
        calls = [call for call in self.graph.calls if call.exact][:1]
        may_have_failed = last_words is not None and self.graph.runs_backend and len(self.graph.calls) > 1
        if self.is_at_fault or self.unsupported or not (calls and (self.graph.reuses_outputs or may_have_failed)):
            return
        case = self.graph.case(calls).with_settings(keeps_outputs=True, backward=False, no_gradient=())
        found = self.tester.run(case, self._stage)
        if found and not found.is_warning and (found.kind != Kind.ERROR or found.marker in (last_words or "")):
            self.add(calls[0], self.tester.classify(case))


def _is_old(calls: list[GraphCall]) -> bool:
    return any(call.ended and time.monotonic() - call.ended > _SECONDS_TO_NEXT_CALL for call in calls)

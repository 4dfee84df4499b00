"""Whole calls as a subject of the checks, for what no graph shows: Dynamo, the Python between graphs, and exports."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from reprokit.diagnose.guards import stale_guard
from reprokit.diagnose.ladder import classify, untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.program import explain
from reprokit.diagnose.program.ahead import Ahead, Task
from reprokit.diagnose.program.checks import Subject
from reprokit.diagnose.program.recording import Recording, WholeCall
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case, Settings
from reprokit.model.classification import Classification
from reprokit.model.collectives import World
from reprokit.model.errors import OutOfMemory, Unsupported
from reprokit.model.margins import Margin
from reprokit.model.outcome import (
    DYNAMO,
    EAGER,
    EXPORTING,
    FAKE,
    JUDGING,
    PYTHON_STATE,
    Divergence,
    Kind,
    Outcome,
    Signature,
    is_compiling,
    same_failure,
    uses_dynamo,
)
from reprokit.model.reasons import RESULTS, Check, Omission, Reason
from reprokit.pool.client import Client, Query
from reprokit.protocol.events import CallRef
from reprokit.protocol.jobs import StageRun
from reprokit.protocol.replay_jobs import Compared
from reprokit.protocol.sampling import FIRST_CALLS
from reprokit.render import repro as render

_SHORT_FUNCTION = 10  # ops
_TAPED_PLACES = 3
_AOT = "aot_eager"
_CHANGED_SINCE = "The model or its export may have been changed since, or it reads a library's globals."


class Functions(Subject[WholeCall]):
    checks, if_unsupported = (Check.PYTHON_STATE,), Reason.NO_SNAPSHOT

    def __init__(self, tester: Tester, recording: Recording) -> None:
        super().__init__(tester, Ahead(tester.client))
        self.recording = recording
        self.covered: set[CallRef] = set()  # calls whose real results were compared
        self._faithful: set[tuple[str, frozenset[int]]] = set()  # functions and graphs whose replay has once matched
        self._unexplained: set[tuple[str, Signature]] = set()
        self._backward_hooks: dict[str, set[object]] = {}  # each function's, as they have been
        self._taped: set[str] = set()
        self._with_other_numbers: set[CallRef] = set()  # random ones, so that their real results say nothing

    def backend(self, call: WholeCall) -> str:
        return self.settings(call).backend

    def settings(self, call: WholeCall) -> Settings:
        return call.case().settings

    def _hides_its_graphs(self, call: WholeCall) -> bool:
        return isinstance(call.template, Case) and call.template.settings.hides_its_graphs

    def is_settled(self, call: WholeCall) -> bool:
        return self.findings.blames_compiler(up_to=(call.call, float("inf")))

    def _not_replayed(self, call: WholeCall, why: Omission) -> None:
        """Only a call that returned, and whose graphs stand in for it, may go without a replay."""
        where, has_graphs = call.call.where, not self._hides_its_graphs(call)
        has_graph_failure = any(other.failure and other.call == call.call for _, other in self.recording.graph_calls())
        if not (why.reason.is_planned or why.reason.is_of_single_calls):
            self.omit(call, why)
        elif call.failure and not (call.is_presumed or has_graph_failure):
            text = f"{call.call} fails ({call.failure.message}), and cannot be run again to say why: {why.text}"
            self.omit(call, Omission(Reason.UNEXPLAINED, text), [Check.OUTPUTS])
        elif not has_graphs:
            self.omit(call, Omission(Reason.UNSUPPORTED, f"the call at {where} cannot be tested: {why.text}"), RESULTS)
        elif not call.failure:
            text = f"the Python around the graphs of the call at {where} was not tested: {why.text}"
            self.omit(call, Omission(Reason.NO_SNAPSHOT, text))

    def _check_one(self, call: WholeCall, answer: Compared | None) -> None:
        try:
            if reason := call.why_not_replayable:
                raise Unsupported(reason)
            super()._check_one(call, answer)
        except Unsupported as error:
            self._not_replayed(call, Omission.of(error, Reason.NO_SNAPSHOT))
        except OutOfMemory:  # with gradients for all its outputs, it may well take more than the job did
            if call.call not in self.covered or self._hides_its_graphs(call):
                raise
            text = f"{call.call} does not fit in memory when it is traced again, so only its real results were compared"
            self.omit(call, Omission(Reason.NOT_RECOMPILABLE, text))

    def _case(self, call: WholeCall, with_history: bool = False) -> Case:
        case = call.case(self._history(call)[:-1] if with_history else None)
        backward = self.tester.client.options.backward
        if backward is None:
            own = [graph for graph, other in self.recording.graph_calls() if other.call == call.call]
            unwatched = any(isinstance(g.template, str) and g.found_in == call.call for g in self.recording.graphs)
            backward = any(graph.reached for graph in own) or (unwatched and self.recording.saw_backward)
        return case.with_settings(backward=backward and case.settings.grad_mode == "enable_grad")

    def as_recorded(self, wanted: CallRef) -> Case | None:
        """Return the snapshots up to this call. If it has none, they end at the last one from the same line."""
        calls = [c for c in self.recording.whole_calls.values() if c.is_replayable and c.call.where == wanted.where]
        call = max(calls, key=lambda call: (call.call == wanted, call.call), default=None)
        return self._case(call, with_history=True) if call and not self.tester.client.options.device else None

    def _history(self, call: WholeCall) -> list[WholeCall]:
        return explain.history_of(call, list(self.recording.whole_calls.values()))

    def _variants(self, call: WholeCall, case: Case, seen: Divergence) -> Iterator[Case]:
        return explain.variants_of_call(self.tester, self._history(call)[-len(case.calls) :], case, seen)

    def _wanted(self, case: Case) -> Iterator[str]:
        """Yield the stages that are wanted and that see the call's Python."""
        backend = case.settings.backend
        sees_python = is_compiling if backend in EXPORTING else uses_dynamo
        return filter(sees_python, self.tester.client.options.selected(backend))

    def _first_stage(self, case: Case) -> str | None:
        return next(self._wanted(case), None)

    def _stage_to_trace(self, case: Case) -> str | None:
        backend = case.settings.backend
        is_export = backend in EXPORTING and backend in self.client.options.selected(backend)
        return backend if is_export else self._first_stage(case)

    def add(self, call: WholeCall, table: Classification) -> None:
        graphs = (graph.case([other]) for graph, other in self.recording.graph_calls() if other.call == call.call)
        cases = [*graphs, *([table.case] if table.case and not table.case.is_snapshot else [])]
        size = max((case.measure() for case in cases), key=lambda size: size["ops"], default=None)
        self.tester.findings.add(call.position, str(call.call), table, size)

    def _replay_in_eager(self, call: WholeCall) -> tuple[Case, Outcome]:
        """Raise Unsupported if the call has failed, and its replay cannot tell whose fault that is."""
        case, eager = self._eager(self._case(call), self.client if call.failure else self.ahead)
        if call.failure and call.world and self._needs_its_world(case, call.world, eager):
            raise Unsupported("it uses the process group, which needs the other ranks")
        return case, eager

    def _needs_its_world(self, case: Case, world: World, eager: Outcome) -> bool:
        """Tell whether a call ends in another way in eager once it has a process group."""
        alone, joined = eager.divergence, self.tester.client.run(case.with_settings(world=world), EAGER).divergence
        return not same_failure(alone, joined) if alone and joined else bool(alone or joined)

    def _eager(self, case: Case, asked: Client | Ahead) -> tuple[Case, Outcome]:
        """Replay a call. One that makes its own backward pass leaves nothing for another."""
        eager = asked.run(case, EAGER)
        if eager.divergence and eager.divergence.phase == "backward" and case.settings.backward:
            return self._eager(case.with_settings(backward=False), asked)
        return case, eager

    def questions(self, calls: list[WholeCall]) -> Iterator[Task]:
        def trace_again(case: Case) -> None:
            if stage := self._stage_to_trace(case):
                case, eager = self._eager(case, self.ahead)
                self.ahead.run(case, stage, eager)

        for call in calls:
            if call.compiled and call.ended and call.is_replayable and not (call.failure or self.is_settled(call)):
                yield partial(trace_again, self._case(call))
        yield from self.comparisons(calls)

    # Calls that failed

    def explain_failure(self, call: WholeCall, failure: Divergence) -> Classification | None:
        tester = self.tester
        verdicts = [entry.table.verdict for entry in list(tester.findings.tested) if entry.position[0] == call.call]
        if any(verdict and verdict.stage != FAKE and verdict.kind in explain.FAILURES for verdict in verdicts):
            return None  # one of its graphs shows it
        tester.progress.step(f"{call.call} fails; looking for the function at fault")
        case, eager = self._replay_in_eager(call)
        stage = self._first_stage(case)
        if case.settings.backend in EXPORTING and failure.stage in tester.client.options.selected(failure.stage):
            stage = failure.stage if not self._fails(case, stage, eager) else stage
        if eager.divergence:
            seen = eager.divergence
        elif stage is None:
            self._test_ops_between_graphs(call, case, needed=True)
            return None
        else:
            seen = replace(failure, stage=stage)
        history = self._case(call, with_history=not eager.divergence).with_settings(backward=case.settings.backward)
        table = explain.first_that_shows(tester, self._variants(call, history, seen), seen, bool(eager.divergence))
        if not (table or eager.divergence) and failure.stage in set(self._wanted(case)) - {seen.stage}:
            # Dynamo refuses some things only when a backend is to follow.
            table = explain.first_that_shows(tester, explain.scenarios(tester, [call], case), failure)
        if table and table.verdict:
            return table
        if eager.divergence and failure.exception != seen.exception and seen.exception not in failure.detail:
            raise Unsupported(f"in eager it fails in another way ({seen.message})")
        if not call.is_presumed or self._fails(history, seen.stage, eager):
            return explain.bare_finding(tester, case.settings.backend, seen)
        return None

    def _fails(self, case: Case, stage: str | None, eager: Outcome) -> Divergence | None:
        if stage is None or stage == EAGER:
            return eager.divergence
        return self.tester.client.run(case, stage, eager).divergence

    # Calls that returned

    def replays(self, calls: list[WholeCall]) -> Iterator[tuple[list[WholeCall], Case, StageRun]]:
        by_settings: dict[str, list[WholeCall]] = {}
        for call in calls:
            if call.is_replayable and self._first_stage(call.case()):
                by_settings.setdefault(replace(call.case(), calls=()).digest, []).append(call)
        for alike in by_settings.values():
            case = alike[-1].case(alike[:-1])
            yield alike, case, replace(self.client.stage_run(case), stage=str(self._first_stage(case)))

    def take_in(self, call: WholeCall, answer: Compared) -> list[Divergence]:
        real = [d for d in answer.divergences if not d.is_about_strides and not 0 < d.severity < Margin.OF_A_WHOLE_CALL]
        if answer.omission and answer.omission.reason in (Reason.NOT_SAMPLED, Reason.RANDOM_NUMBERS):
            self._with_other_numbers.update([call.call] if answer.omission.reason is Reason.RANDOM_NUMBERS else ())
            self.omit(call, answer.omission if self._first_stage(call.case()) else Reason.NOT_SELECTED)
        elif answer.omission:
            self._not_replayed(call, answer.omission)
        elif not real:
            self.ledger.passed(call.call.where, (*self.checks, Check.OUTPUTS, Check.MUTATION), call.call.key)
            self.covered.add(call.call)
            self._faithful.add((call.function, call.graph_ids))
        if call.real and not real:
            self._check_backward_hooks(call, answer)
        if not (call.ended and (call.compiled or real)):
            return []
        case, eager = self._replay_in_eager(call)
        if self._replay_compiled(call, case, eager):
            return []
        self._test_ops_between_graphs(call, case, needed=False)
        if real and real[0].gist == PYTHON_STATE and (call.function, real[0].signature) in self._unexplained:
            return []
        stage = self.backend(call) if self._hides_its_graphs(call) else None
        return [replace(real[0], stage=stage or real[0].stage)] if real else []

    def check_random_calls(self) -> None:
        """Run the first and last calls that drew other numbers through Dynamo alone, which draws eager's."""
        waiting: dict[str, list[WholeCall]] = {}
        for call in self.recording.whole_calls.values():
            if call.call in self._with_other_numbers and not self.is_settled(call):
                waiting.setdefault(replace(call.case(), calls=()).digest + call.function, []).append(call)
        for calls in waiting.values():
            *earlier, last = calls = list(dict.fromkeys([*calls[:FIRST_CALLS], *calls[-2:]]))
            if not all(call.compiled for call in calls):
                with self.ledger.attempt(last.call.where, self.checks, self.if_unsupported):
                    self._check_in_a_row(calls, last.case(earlier).with_settings(backward=False))

    def _check_in_a_row(self, calls: list[WholeCall], case: Case) -> None:
        stage, eager = self._first_stage(case), self.client.run(case, EAGER)
        if stage is None or eager.divergence:
            return
        seen = self.client.run(case, stage, eager).divergence
        if not seen or seen.is_about_strides:
            for call in calls:
                self.ledger.passed(call.call.where, self.checks, call.call.key)
        elif seen.kind != Kind.ERROR and (table := self.case_showing(calls[seen.call], seen)):
            self.add(calls[seen.call], table)

    def _check_backward_hooks(self, call: WholeCall, answer: Compared) -> None:
        """Test a call that reused compiled code, though its modules have gained or lost backward hooks."""
        known = self._backward_hooks.setdefault(call.function, {answer.backward_hooks})
        is_new = answer.backward_hooks not in known
        known.add(answer.backward_hooks)
        case = self._case(call)
        if is_new and not call.compiled and case.settings.backward and (stage := self._first_stage(case)):
            suspected = Divergence(stage, Kind.GRADIENTS, "a backward hook does not run", phase="backward")
            cases = explain.scenarios(self.tester, self._history(call), case)
            if (table := explain.first_that_shows(self.tester, cases, suspected)) and table.verdict:
                self.add(call, table)

    def _replay_compiled(self, call: WholeCall, case: Case, eager: Outcome) -> bool:
        """Trace the call again in a worker, and tell whether that settles it."""
        tester, backend = self.tester, case.settings.backend
        if (stage := self._stage_to_trace(case)) is None or not tester.is_new(case):
            return False
        outcome = self.ahead.run(case, stage, eager)
        if eager.backward_is_seen and not outcome.divergences and _AOT in tester.client.options.selected(backend):
            outcome = tester.client.run(case, _AOT, eager)  # it makes one autograd node of a whole graph
        seen = outcome.divergence
        if eager.divergence and not (seen and seen.kind == Kind.MISSING_ERROR):  # the program's own call returned
            if eager.divergence.kind == Kind.ERROR:
                raise Unsupported(f"it fails when it is run again in eager ({eager.message})")
            self.omit(
                call,
                Omission(Reason.REPLAY_CRASHED, f"{call.call} fails when it is run again in eager: {eager.message}"),
            )
            return True
        if seen and seen.kind == Kind.ERROR and not call.suppresses_errors:
            raise Unsupported(f"Dynamo cannot trace it outside the program ({seen.message})")
        table = untested(tester.client, None, backend).with_outcome(eager).with_outcome(outcome)
        if seen and not seen.is_about_strides:
            tester.progress.step(f"{call.call} diverges; looking for the function at fault")
            variants = self._variants(call, case, seen)
            table = explain.first_that_shows(tester, variants, seen, bool(eager.divergence)) or table
        if backend in EXPORTING and not seen and (left_out := self.recording.setting_left_out):
            raise Unsupported(left_out)
        if (
            backend in EXPORTING or not call.real or (call.call in self._with_other_numbers and not seen)
        ):  # then this is all that tests its Python
            self.ledger.passed(call.call.where, [Check.STAGES] if backend in EXPORTING else self.checks, call.call.key)
        if case.settings.hides_its_graphs or (seen and not seen.is_about_strides):
            self.add(call, table)
        return bool(seen and not seen.is_about_strides)

    def case_showing(self, call: WholeCall, seen: Divergence) -> Classification | None:
        first = replace(seen, stage=self._first_stage(call.case()) or seen.stage)
        table = self.explain(call.call, first) or self.explain(call.call, replace(seen, stage=self.backend(call)))
        is_dynamos = table.verdict.stage == DYNAMO if table and table.verdict else not self._hides_its_graphs(call)
        if is_dynamos and not call.compiled:
            self._blame_a_guard(call, table.case if table else None)
        return table

    def _blame_a_guard(self, call: WholeCall, case: Case | None) -> None:
        """The call has run an earlier one's code, and is right when it is traced anew."""
        history = self._history(call)
        cases = [case] if case else explain.scenarios(self.tester, history, self._case(call, with_history=True))
        if blame := next(filter(None, map(stale_guard, cases)), None):
            self.findings.causes[call.position] = blame

    def excuse(self, call: WholeCall, seen: Divergence) -> Omission | None:
        """A snapshot lacks a library's globals and patches, and untraced code may read anything."""
        self._unexplained.add((call.function, seen.signature))
        text = f"{call.call} differs from eager in your run ({seen.message}), but not when it is compiled anew"
        if self.backend(call) in EXPORTING and not self.recording.setting_left_out:
            return Omission(Reason.UNEXPLAINED, f"{text}. {_CHANGED_SINCE}")
        if self._hides_its_graphs(call):
            return None
        # The first replay of these graphs is of the call that traced them, or of the next: no guard is stale yet.
        if (call.function, call.graph_ids) not in self._faithful or seen.gist == PYTHON_STATE:
            return Omission(Reason.SNAPSHOT_DIFFERS, f"{text}; it may read something outside its arguments")
        if call.graphs == 1 and not self.recording.graph_break:  # all of its Python was traced
            return None
        return Omission(Reason.UNEXPLAINED, f"{text}. Either a guard is missing, or it reads something that changes.")

    def explain(self, ref: CallRef, seen: Divergence) -> Classification | None:
        """Look for a function of this call that shows the failure, given its earlier calls."""
        call, tester = self.recording.whole_calls.get(ref), self.tester
        if (
            call is None
            or call.why_not_replayable
            or seen.stage not in tester.client.options.selected(call.case().settings.backend)
        ):
            return None
        history = self._case(call, with_history=True)
        if seen.phase == "backward":
            history = history.with_settings(backward=True)
        cases = self._variants(call, history, seen)
        if render.uses_inductor(history, seen.stage) and len(history.calls) > 1:
            cases = (variant for case in cases for variant in (case, case.with_settings(graph_caches=True)))
        table = explain.first_that_shows(tester, cases, seen)
        return table if table and table.verdict else None

    # In the place of graphs

    def _test_ops_between_graphs(self, call: WholeCall, case: Case, needed: bool) -> None:
        """Give the stages that need no Dynamo all ops of a call, for the first few places where graphs lack some."""
        client, backend = self.tester.client, case.settings.backend
        stages = client.options.selected(backend)
        if backend not in EXPORTING:
            stages = tuple(stage for stage in stages if stage in (FAKE, *JUDGING))
        is_wanted = needed or backend in EXPORTING or call.graph_break
        is_new = call.call.where not in self._taped and len(self._taped) < _TAPED_PLACES
        if not (stages and is_wanted and (is_new or needed)) or not (
            client.has_gpu or client.options.device in (None, "cpu")
        ):
            return
        self._taped.add(call.call.where)
        with contextlib.suppress(Unsupported):
            if taped := explain.tape(self.tester, case):
                taped = apply_overrides(taped, client.options)
                if (eager := client.run(taped, EAGER)).status == "ok":
                    table = untested(client, taped, backend).with_outcome(eager)
                    for stage in (stage for stage in stages if stage not in (EAGER, backend)):
                        run = taped.with_settings(backward=False) if stage == FAKE else taped
                        table = table.with_outcome(client.run(run, stage, eager))
                    self.omit(call, Reason.NOT_APPLICABLE, [] if call.graphs or needed else [Check.STAGES])
                    self.ledger.enter_stages(call.call.where, table, call.call.key)
                    return self.tester.findings.add(call.position, str(call.call), table)
        if needed:
            raise Unsupported("Dynamo fails on it, and its ops cannot be recorded without Dynamo")
        return None

    def in_place_of_graph(self, ref: CallRef, backend_first: bool) -> Classification | None:
        """Take the call down the ladder in which a graph was found that cannot be written out, if that can be done."""
        call, tester = self.recording.whole_calls.get(ref), self.tester
        if call is None or call.why_not_replayable:
            return None
        case, eager = self._replay_in_eager(call)
        device = self.client.options.device
        if (eager.divergence and not call.failure) or (device and case.uses_cuda != device.startswith("cuda")):
            return None
        as_it_ran = Query() if backend_first and not call.failure else None
        stages = partial(classify, case=case, every_stage=tester.every_stage, eager=eager, as_it_ran=as_it_ran)
        table = stages(self.client) if call.failure else self.client.routinely(stages, _has_only_warnings)
        if self.recording.setting_left_out and not table.verdict:
            return None
        if verdict := table.verdict:
            if table.blames_compiler and verdict.kind == Kind.ERROR and not call.failure and verdict.phase == "forward":
                return None
            variants = self._variants(call, case, verdict)
            smaller = explain.first_that_shows(tester, variants, verdict, bool(eager.divergence))
            table = smaller if smaller and smaller.verdict else table
        self.add(call, table)
        return table

    def in_public_terms(self, ref: CallRef, table: Classification) -> Classification:
        """A graph spells torch.func in private calls. A short function that fails the same way reads far better."""
        call, verdict = self.recording.whole_calls.get(ref), table.verdict
        assert verdict and table.case
        nodes = table.case.graph.nodes
        uses_transforms = any("_functorch" in n.target for n in nodes) and not any(
            n.op == "flex_attention" for n in nodes
        )
        if (
            self.tester.every_stage
            or not (uses_transforms and table.blames_compiler and call)
            or call.why_not_replayable
        ):
            return table
        eager_fails, carried = bool(table.outcome(EAGER).divergence), table.case.setup
        for case in itertools.chain(*explain.functions(self.tester, self._case(call))):
            if case.program.ops <= _SHORT_FUNCTION and all(s.role != "definition" or s in carried for s in case.setup):
                found = self.tester.run(
                    case := apply_overrides(case, self.tester.client.options), verdict.stage, eager_fails
                )
                if found and same_failure(found, verdict):
                    return self.tester.classify(case)
        return table


def _has_only_warnings(table: Classification) -> bool:
    return all(found.is_warning for found in table.findings)

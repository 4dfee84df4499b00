"""Test whole calls, for what no graph shows: Dynamo's own work, the Python between graphs, and exports."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from reprokit.diagnose.ladder import classify, untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.program import explain
from reprokit.diagnose.program.coverage import Ledger
from reprokit.diagnose.program.recording import RecordedGraph, Recording, WholeCall
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.classification import Classification
from reprokit.model.collectives import World
from reprokit.model.errors import Unsupported
from reprokit.model.observation import Observation
from reprokit.model.outcome import (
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
from reprokit.protocol.events import CallRef
from reprokit.protocol.replay_jobs import Compared, CompareWithEager, RealResult
from reprokit.render import repro as render

_SHORT_FUNCTION = 10  # ops
_TAPED_PLACES = 3
_AOT = "aot_eager"
_GROSS = 30  # times what rounding explains: a whole call piles up the rounding of all its graphs


@dataclass
class CallChecks:
    tester: Tester
    recording: Recording
    ledger: Ledger
    covered: set[CallRef] = field(default_factory=set)  # calls whose real results were compared
    _faithful: set[str] = field(default_factory=set)  # functions of which a replay has matched the real call
    _unexplained: set[tuple[str, Signature]] = field(default_factory=set)
    _backward_hooks: dict[str, set[object]] = field(default_factory=dict)  # each function's, as they have been
    _taped: set[str] = field(default_factory=set)

    def check(self, calls: list[WholeCall]) -> None:
        """Test calls of one function."""
        usable = []
        for call in calls:
            call.tested = True
            if reason := call.why_not_replayable:
                self.ledger.left_out(call.call, reason)
                self._not_replayed(call, reason)
            else:
                usable.append(call)
        answers = self._compare([call for call in usable if isinstance(call.result, Observation)])
        for call in usable:
            if self.tester.findings.blames_compiler(up_to=(call.call, float("inf"))):
                break
            try:
                if call.failure:
                    self._check_failure(call, call.failure)
                elif call.ended:
                    self._check_result(call, answers.get(call))
            except Unsupported as error:
                self._not_replayed(call, str(error))

    def _not_replayed(self, call: WholeCall, reason: str) -> None:
        findings = self.tester.findings
        has_graph_failure = any(other.failure and other.call == call.call for _, other in self.recording.graph_calls())
        if call.failure and not (call.is_presumed or has_graph_failure):
            findings.doubt(f"{call.call} fails ({call.failure.message}), and cannot be replayed to say why: {reason}")
        elif isinstance(call.template, Case) and call.template.settings.backend in EXPORTING:
            findings.doubt(f"the call at {call.call.where} cannot be tested: {reason}")
        elif not call.failure:
            findings.note(f"the Python around the graphs of the call at {call.call.where} was not tested: {reason}")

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

    def _add(self, call: WholeCall, table: Classification) -> None:
        graphs = (graph.case([other]) for graph, other in self.recording.graph_calls() if other.call == call.call)
        cases = [*graphs, *([table.case] if table.case and not table.case.is_snapshot else [])]
        size = max((case.measure() for case in cases), key=lambda size: size["ops"], default=None)
        self.tester.findings.add(call.position, str(call.call), table, size)

    def _replay_in_eager(self, call: WholeCall) -> tuple[Case, Outcome]:
        """Raise Unsupported if the call has failed, and its replay cannot tell whose fault that is."""
        case, eager = self._eager(self._case(call))
        if call.failure and call.world and self._needs_its_world(case, call.world, eager):
            raise Unsupported("it uses the process group, which a replay lacks")
        return case, eager

    def _needs_its_world(self, case: Case, world: World, eager: Outcome) -> bool:
        """Tell whether a call ends in another way in eager once it has a process group."""
        alone, joined = eager.divergence, self.tester.client.run(case.with_settings(world=world), EAGER).divergence
        return not same_failure(alone, joined) if alone and joined else bool(alone or joined)

    def _eager(self, case: Case) -> tuple[Case, Outcome]:
        """Replay a call. One that makes its own backward pass leaves nothing for another."""
        eager = self.tester.client.run(case, EAGER)
        if eager.divergence and eager.divergence.phase == "backward" and case.settings.backward:
            return self._eager(case.with_settings(backward=False))
        return case, eager

    # Calls that failed

    def _check_failure(self, call: WholeCall, failure: Divergence) -> None:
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
            return self._test_ops_between_graphs(call, case, needed=True)
        else:
            seen = replace(failure, stage=stage)
        history = self._case(call, with_history=not eager.divergence).with_settings(backward=case.settings.backward)
        table = explain.first_that_shows(tester, self._variants(call, history, seen), seen, bool(eager.divergence))
        if not (table or eager.divergence) and failure.stage in set(self._wanted(case)) - {seen.stage}:
            # Dynamo refuses some things only when a backend is to follow.
            table = explain.first_that_shows(tester, explain.scenarios(tester, [call], case), failure)
        self.ledger.compared(call.call)
        if table and table.verdict:
            self._add(call, table)
        elif eager.divergence and failure.exception != seen.exception and seen.exception not in failure.detail:
            raise Unsupported(f"in eager it fails in another way ({seen.message})")
        elif not call.is_presumed or self._fails(history, seen.stage, eager):
            self._add(call, explain.bare_finding(tester, case.settings.backend, seen))
        return None

    def _fails(self, case: Case, stage: str | None, eager: Outcome) -> Divergence | None:
        if stage is None or stage == EAGER:
            return eager.divergence
        return self.tester.client.run(case, stage, eager).divergence

    # Calls that returned

    def _compare(self, calls: list[WholeCall]) -> dict[WholeCall, Compared]:
        client = self.tester.client
        answers: dict[WholeCall, Compared] = {}
        by_settings: dict[str, list[WholeCall]] = {}
        for call in calls:
            if self._first_stage(call.case()):
                by_settings.setdefault(replace(call.case(), calls=()).digest, []).append(call)
        for alike in by_settings.values():
            case, options = alike[-1].case(alike[:-1]), client.options
            run = replace(
                client.stage_run(case), stage=str(self._first_stage(case)), rtol=options.rtol, atol=options.atol
            )
            results = tuple(RealResult(call.result) for call in alike if isinstance(call.result, Observation))
            with contextlib.suppress(Unsupported):
                answers.update(zip(alike, client.case_job(case, CompareWithEager(run, results)) or (), strict=False))
        return answers

    def _check_result(self, call: WholeCall, answer: Compared | None) -> None:
        real = [d for d in answer.divergences if not d.is_warning and not 0 < d.severity < _GROSS] if answer else []
        if answer and not answer.doubt:
            self.ledger.compared(call.call)
            self.covered.add(call.call)
            if not real:
                self._faithful.add(call.function)
        elif answer and answer.doubt:
            self.ledger.left_out(call.call, answer.doubt)
        if answer and not real:
            self._check_backward_hooks(call, answer)
        if call.compiled or real:
            case, eager = self._replay_in_eager(call)
            if not self._replay_compiled(call, case, eager):
                is_known = (
                    real and real[0].gist == PYTHON_STATE and (call.function, real[0].signature) in self._unexplained
                )
                if real and not (eager.divergence or is_known):
                    self._explain_difference(call, real[0])
                self._test_ops_between_graphs(call, case, needed=False)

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
                self._add(call, table)

    def _replay_compiled(self, call: WholeCall, case: Case, eager: Outcome) -> bool:
        """Trace the call again in a worker, and tell whether that has shown an error."""
        tester, backend = self.tester, case.settings.backend
        stage = (
            backend
            if backend in EXPORTING and backend in tester.client.options.selected(backend)
            else self._first_stage(case)
        )
        if stage is None or not tester.is_new(case):
            return False
        outcome = tester.client.run(case, stage, eager)
        if eager.backward_is_seen and not outcome.divergences and _AOT in tester.client.options.selected(backend):
            outcome = tester.client.run(case, _AOT, eager)  # it makes one autograd node of a whole graph
        seen = outcome.divergence
        if eager.divergence and not seen:
            raise Unsupported(f"it fails when replayed ({eager.message})")
        if seen and seen.kind == Kind.ERROR and not call.suppresses_errors:
            raise Unsupported(f"Dynamo cannot trace its snapshot ({seen.message})")
        table = untested(tester.client, None, backend).with_outcome(eager).with_outcome(outcome)
        if seen and not seen.is_warning:
            tester.progress.step(f"{call.call} diverges; looking for the function at fault")
            variants = self._variants(call, case, seen)
            table = explain.first_that_shows(tester, variants, seen, bool(eager.divergence)) or table
        if backend in EXPORTING:
            self.ledger.compared(call.call)
        if backend in EXPORTING or (seen and not seen.is_warning):
            self._add(call, table)
        return bool(seen and not seen.is_warning)

    def _explain_difference(self, call: WholeCall, seen: Divergence) -> None:
        """The real result differs from eager's, and tracing this call alone does not show why."""
        tester, history = self.tester, self._case(call, with_history=True)
        backend = history.settings.backend
        if (table := self.explain(call.call, seen)) or (table := self.explain(call.call, replace(seen, stage=backend))):
            return self._add(call, table)
        self._unexplained.add((call.function, seen.signature))
        is_all_traced = call.function in self._faithful and call.graphs == 1 and not self.recording.graph_break
        # Another thread may have changed an object.
        if backend in EXPORTING or (is_all_traced and seen.gist != PYTHON_STATE):
            # All of its Python was traced, so it has read nothing that a snapshot lacks.
            stage = backend if backend in EXPORTING else seen.stage
            return self._add(call, explain.bare_finding(tester, backend, replace(seen, stage=stage)))
        text = f"{call.call} differs from its replay in eager ({seen.message}), and no compilation in a worker does"
        if call.function in self._faithful and seen.severity and seen.gist != PYTHON_STATE:
            return tester.findings.doubt(f"{text}. Either a guard is missing, or it reads something that changes.")
        return tester.findings.note(f"{text}; it may read something outside its arguments")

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
                    self.ledger.compared(call.call)
                    return self.tester.findings.add(call.position, str(call.call), table)
        if needed:
            raise Unsupported("Dynamo fails on it, and its ops cannot be recorded without Dynamo")
        return None

    def in_place_of_graph(self, ref: CallRef, reason: str) -> None:
        """Test the call in which a graph was found that cannot be written out."""
        call, tester = self.recording.whole_calls.get(ref), self.tester
        if call is None or call.why_not_replayable:
            raise Unsupported(reason)
        case, eager = self._replay_in_eager(call)
        if eager.divergence and not call.failure:
            raise Unsupported(reason)
        table = classify(tester.client, case, every_stage=tester.every_stage, eager=eager)
        if verdict := table.verdict:
            if table.blames_compiler and verdict.kind == Kind.ERROR and not call.failure and verdict.phase == "forward":
                raise Unsupported(reason)
            variants = self._variants(call, case, verdict)
            smaller = explain.first_that_shows(tester, variants, verdict, bool(eager.divergence))
            table = smaller if smaller and smaller.verdict else table
        self.ledger.compared(ref)
        self._add(call, table)

    def count_as_healthy(self, graph: RecordedGraph, reason: str) -> None:
        """Enter a graph whose real results agree with eager, though no worker can compile it."""
        call = self.recording.whole_calls.get(graph.found_in)
        template = graph.template if isinstance(graph.template, Case) or not call else call.template
        if isinstance(template, Case):
            backend, where = template.settings.backend, graph.found_in.where
            table = untested(self.tester.client, None, backend).with_outcome(Outcome(EAGER, "ok"))
            self.tester.findings.add(
                (graph.found_in, 0), str(graph.found_in), table.with_outcome(Outcome(backend, "ok"))
            )
            self.tester.findings.note(f"only the real results of the call at {where} were compared: {reason}")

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

"""Failures that no recorded graph shows: found by comparing whole runs of the script, call by call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from reprokit.core.case import KEEPS_THE_GRAPH, Case
from reprokit.core.classification import Classification
from reprokit.core.errors import Unsupported
from reprokit.core.jobs import CompareCalls
from reprokit.core.observation import Observation
from reprokit.core.outcome import (
    DYNAMO,
    EAGER,
    FAKE,
    ON_PURPOSE,
    Across,
    Divergence,
    Kind,
    Outcome,
    is_compiling,
    same_failure,
    uses_dynamo,
)
from reprokit.core.progress import Progress
from reprokit.diagnose.ladder import classify, untested
from reprokit.diagnose.overrides import apply_overrides
from reprokit.diagnose.script_run import CompiledCall, ScriptRun
from reprokit.pool.client import Client
from reprokit.read.script_job import Mode

_SHORT_FUNCTION = 10  # ops


@dataclass(frozen=True)
class Suspect:
    call: CompiledCall
    divergence: Divergence | None  # None where no compiling stage was asked for
    eager_failure: Divergence | None = None


class WholeCalls:
    def __init__(
        self,
        client: Client,
        progress: Progress,
        recording: ScriptRun,
        start: Callable[[Mode], ScriptRun],
        every_stage: bool,
    ) -> None:
        self.client, self.progress, self.recording = client, progress, recording
        self.start, self.every_stage = start, every_stage
        self.eager, self.live = start(Mode.EAGER), start(Mode.LIVE)
        self.notes: list[str] = []
        # Once a run has rounded differently from eager, its weights drift, and only its failures can be compared.
        self._drifted: set[Mode] = set()

    def forget_window(self) -> None:
        self.eager.forget_window()
        self.live.forget_window()

    # Finding

    def first_dynamo_problem(self, calls: list[CompiledCall]) -> Suspect | None:
        """The first call that Dynamo gets wrong, or that fails without giving a graph."""
        if not any(call.failure or self._compiling_stages(call) for call in calls):
            return None
        self.eager.advance(len(self.recording.calls))
        for call in calls:
            in_eager = self._same_call(self.eager, call)
            stage = next(filter(uses_dynamo, self._compiling_stages(call)), None)
            if call.failure and (in_eager is None or in_eager.failure):
                if not call.graph_failed:
                    failure = in_eager.failure if in_eager else None
                    return Suspect(call, failure and replace(failure, stage=EAGER), failure)
            elif stage is None:
                if call.failure:
                    return Suspect(call, None)
            elif in_eager is None or (in_eager.inputs != call.inputs and not call.failure):
                self._note_unrepeatable(call)
            elif divergence := self._compare(stage, in_eager, call, self.recording, gross_only=False):
                return Suspect(call, divergence, in_eager.failure)
        return None

    def first_backend_problem(self, calls: list[CompiledCall], sensitive: bool) -> Suspect | None:
        """A safety net: the script as it really runs may fail where its graphs, compiled alone, do not."""
        options = self.client.options
        if sensitive:  # it took more noisy runs, or float64, to explain a graph than a whole script can be given
            self._drifted.add(Mode.LIVE)
        calls = [call for call in calls if call.backend in self._compiling_stages(call) and call.backend != DYNAMO]
        if not calls or options.device:
            return None
        self.live.advance(len(self.recording.calls))
        for call in calls:
            in_eager, live = self._same_call(self.eager, call), self._same_call(self.live, call)
            if not (in_eager and live and (in_eager.inputs == live.inputs or live.failure)):
                continue
            if found := self._compare(call.backend, in_eager, live, self.live, gross_only=True):
                return Suspect(call, found, in_eager.failure)
        return None

    def really_fails(self, call: CompiledCall) -> bool:
        """Whether the script, under the real compiler, fails in or just after this call."""
        run = self._rerun(Mode.LIVE, call)
        live = self._same_call(run, call)
        return live is None or self._failure(run, live) is not None

    def _compiling_stages(self, call: CompiledCall) -> list[str]:
        return [stage for stage in self.client.options.selected(call.backend) if is_compiling(stage)]

    def _same_call(self, run: ScriptRun, call: CompiledCall) -> CompiledCall | None:
        other = run.calls[call.number] if call.number < len(run.calls) else None
        return other if other and other.where == call.where else None

    def _note_unrepeatable(self, call: CompiledCall) -> None:
        if not self.notes:
            self.notes.append(
                f"a second run of the script does not repeat call {call.number + 1} ({call.where}), "
                "so from there Dynamo was tested on its graphs only, not on the Python around them"
            )

    def _compare(
        self, stage: str, eager: CompiledCall, call: CompiledCall, run: ScriptRun, gross_only: bool
    ) -> Divergence | None:
        failure, in_eager = self._failure(run, call), self._failure(self.eager, eager)
        if failure and (not in_eager or (in_eager.kind == Kind.ERROR and failure.kind != Kind.ERROR)):
            return replace(failure, stage=stage)
        if eager.failure and not failure:
            message = f"eager raises {eager.failure.message}; compiled, it returns"
            return replace(eager.failure, stage=stage, kind=Kind.MISSING_ERROR, message=message)
        expected, actual, options = eager.result, call.result, self.client.options
        if not (isinstance(expected, Observation) and isinstance(actual, Observation)) or expected == actual:
            return None
        # A compiler draws other random numbers, and gradients carry those of later calls back to earlier ones.
        draws = gross_only and any(isinstance(c.result, Observation) and c.result.uses_rng for c in self.eager.calls)
        drifted = run.job.mode in self._drifted
        self._drifted.add(run.job.mode)
        if drifted and not gross_only:
            self._note_unrepeatable(call)
        if drifted or draws:
            return None
        if options.backward is False:
            expected = replace(expected, gradients={})
        job = CompareCalls(self.client.store, stage, expected, actual, options.rtol, options.atol, gross_only)
        if not self.client.job(job):
            return None
        results = [seen for variant in (0, 1) if (seen := self._shaken(call, variant, expected))]
        if not results:
            self._note_unrepeatable(call)
            return None
        return self.client.job(replace(job, reruns=tuple(results)))

    def _shaken(self, call: CompiledCall, variant: int, expected: Observation) -> Observation | None:
        """The call with other rounding. Its backward pass may come only after later calls, as a GAN's does."""
        with self.start(Mode.SHAKEN) as run:
            run.job = replace(run.job, variant=variant)
            for until in range(call.number + 1, len(self.eager.calls) + 1):
                run.advance(until)
                again = self._same_call(run, call)
                seen = again.result if again and isinstance(again.result, Observation) else None
                if not seen or run.ended or expected.gradients.keys() <= seen.gradients.keys():
                    break
        return seen

    def _failure(self, run: ScriptRun, call: CompiledCall) -> Divergence | None:
        """In the call, or in the backward pass after it. The script's own assertions do not count."""
        ending = run.ended.failure if run.ended and call.number == len(run.calls) - 1 else None
        in_backward = ending and ending.phase == "backward" and self.client.options.backward is not False
        return call.failure or (ending if in_backward else None)

    def script_goes_on(self) -> bool:
        """Whether another run of the script got to a call that the recorded one never made."""
        return self.eager.paused or self.live.paused

    # Explaining

    def explain(self, suspect: Suspect) -> Classification:
        """The smallest case that shows what the script showed, or failing that the bare finding."""
        self.progress.step("tracer for the function at fault")
        seen, call = suspect.divergence, suspect.call
        fallback: Case | None = None
        on_purpose: list[Case] = []
        found = None
        for case in self._candidates(suspect):
            if seen is None:
                return self._classify(case)
            found = self._run(case, seen.stage, expect_failure=suspect.eager_failure is not None)
            if found and found.gist == ON_PURPOSE:
                # A helper that only passes the answer on, as a bool, shows nothing.
                on_purpose += [case] * bool(found.kind != Kind.VALUES or (found.probe and found.probe.tolerance))
                continue
            if found and case.settings.second_backward and found.gist != seen.gist:
                continue  # that pass is a guess, and most backends refuse one in their own way
            if found and same_failure(found, seen, Across.COMPILERS):
                return self._classify(case)
            # Inside a model, a wrong shape or a lost mutation may have surfaced as wrong values.
            if found and not found.exception and not fallback:
                fallback = case
        # The whole call came last, and it alone tells whether asking is_compiling() is the cause.
        if on_purpose and found and found.gist == ON_PURPOSE:
            fallback = fallback or on_purpose[0]
        if fallback:
            return self._classify(fallback)
        if seen is None:
            raise Unsupported("Dynamo fails on it, and its ops cannot be recorded without Dynamo")
        eager = (
            Outcome.diverged(replace(suspect.eager_failure, stage=EAGER))
            if suspect.eager_failure
            else Outcome(EAGER, "ok")
        )
        return untested(self.client, None, call.backend).with_outcome(eager).with_outcome(Outcome.diverged(seen))

    def as_source(self, call: CompiledCall, reason: str) -> Classification:
        """Test a call whose graph cannot be written out through its source."""
        whole = self._rerun(Mode.FRAMES, call).cases[:1]
        if not whole or isinstance(whole[0], str):
            raise Unsupported(reason)
        case = self._prepared(whole[0], call)
        try:
            eager = self.client.run(case, EAGER)
        except Unsupported:
            raise Unsupported(reason) from None
        if eager.divergence and not call.failure:
            raise Unsupported(reason)
        table = classify(self.client, case, every_stage=self.every_stage, eager=eager)
        if table.verdict and table.blames_compiler and table.verdict.kind == Kind.ERROR and not self.really_fails(call):
            raise Unsupported(reason)
        if table.blames_compiler and not self.every_stage:
            smaller = self.explain(Suspect(call, table.verdict, eager.divergence))
            return smaller if smaller.case and smaller.verdict else table
        return table

    def with_all_ops(self, call: CompiledCall) -> Classification | None:
        """The stage that needs no compiler, for all ops of a call, those between its graphs included."""
        stage = self.client.options.judge or FAKE
        for taped in self._rerun(Mode.TAPE, call).cases[:1]:
            with contextlib.suppress(Unsupported):
                if isinstance(taped, Case):
                    case = self._prepared(taped, call).with_settings(backward=call.backward and stage != FAKE)
                    if (eager := self.client.run(case, EAGER)).status == "ok":
                        table = untested(self.client, case, call.backend).with_outcome(eager)
                        return table.with_outcome(self.client.run(case, stage, eager))
        return None

    def in_public_terms(self, call: CompiledCall, table: Classification) -> Classification:
        """A graph spells torch.func in private calls. A short function that fails the same way reads far better."""
        assert table.verdict and table.case
        in_eager, carried = table.outcome(EAGER).divergence, table.case.setup
        for case in self._functions(call):
            if case.program.ops <= _SHORT_FUNCTION and all(s.role != "definition" or s in carried for s in case.setup):
                found = self._run(case, table.verdict.stage, expect_failure=in_eager is not None)
                if found and same_failure(found, table.verdict):
                    return self._classify(case)
        return table

    def _classify(self, case: Case) -> Classification:
        return classify(self.client, case, every_stage=self.every_stage)

    def _run(self, case: Case, stage: str, expect_failure: bool) -> Divergence | None:
        try:
            eager = self.client.run(case, EAGER)
            if bool(eager.divergence) != expect_failure:
                return None
            return eager.divergence if stage == EAGER else self.client.run(case, stage, eager).divergence
        except Unsupported:
            return None

    def _candidates(self, suspect: Suspect) -> Iterator[Case]:
        """The call's ops as a graph, and then the functions that it enters, smallest first."""
        call = suspect.call
        if suspect.divergence is None or suspect.divergence.kind in (Kind.ERROR, Kind.CRASH, Kind.TIMEOUT):
            taped = self._rerun(Mode.TAPE, call)
            if not taped.cases and taped.ops:  # an op never returned: stop just before it
                taped = self._rerun(Mode.TAPE, call, taped.ops)
            for case in (self._prepared(case, call) for case in taped.cases[:1] if isinstance(case, Case)):
                yield case
                if suspect.divergence and suspect.divergence.phase == "backward":  # as for a gradient penalty
                    yield from (case.with_settings(backward=True, second_backward=how) for how in KEEPS_THE_GRAPH)
        # With no failure to look for, only the whole call will do.
        yield from self._functions(call, whole_only=suspect.divergence is None)

    def _functions(self, call: CompiledCall, whole_only: bool = False) -> list[Case]:
        found = self._rerun(Mode.FRAMES, call).cases
        whole, frames = ([case for case in part if isinstance(case, Case)] for part in (found[:1], found[1:]))
        frames.sort(key=lambda case: sum(len(statement.text) for statement in case.setup) + case.size[0])
        return [self._prepared(case, call) for case in frames * (not whole_only) + whole]

    def _prepared(self, case: Case, call: CompiledCall) -> Case:
        return apply_overrides(case.with_settings(backward=call.backward), self.client.options)

    def _rerun(self, mode: Mode, call: CompiledCall, variant: int = 0) -> ScriptRun:
        with self.start(mode) as run:
            run.job = replace(run.job, variant=variant)
            run.advance(call.number + 1)
        return run

"""Run a program for its divergences, and again where one run leaves a question open."""

from __future__ import annotations

import difflib
from dataclasses import replace

from reprokit.diagnose.findings import Findings
from reprokit.diagnose.program.examination import Examination
from reprokit.diagnose.program.launch import plan_for
from reprokit.diagnose.program.second_runs import ANOTHER_WAY, REFUSED, run_again, was_refused
from reprokit.diagnose.tester import Tester
from reprokit.model.blame import CACHE, Blame
from reprokit.model.classification import Diagnosis
from reprokit.model.reasons import Check, Reason
from reprokit.protocol import events
from reprokit.protocol.confinement import Confinement
from reprokit.read.target import Target


def examine_program(tester: Tester, target: Target) -> Diagnosis:
    plan = plan_for(tester.client, target)
    tester.progress.step(f"running {target.name}")
    if target.live:
        # A compiler that crashes would take the caller with it, so workers meet it first.
        run = Examination(tester, target, replace(plan, runs_backends=False)).watch()
        if tester.findings.first or not run.wants_real_backends():
            return run.conclude()
    run = Examination(tester, target, plan).watch()
    if not tester.findings.blames_compiler() and (missed := run.calls_that_were_missed()):
        run = _with_missed_calls(run, *missed)
    _blame_a_cache(run)
    return run.conclude()


def _blame_a_cache(run: Examination) -> None:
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
        cold = Examination(own, run.target, plan, is_second=True, confinement=confinement).watch()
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


def _with_missed_calls(first: Examination, numbers: frozenset[int], question: str) -> Examination:
    """Run the program again up to these calls, and record them. Return the run that has found more."""
    tester, runs = first.tester, [first]
    plan = replace(first.launch.plan, focus=numbers, last_call=max(numbers))

    def attempt(confinement: Confinement | None) -> str | None:
        own = replace(tester, findings=Findings(notes=list(tester.findings.notes)), _digests=set())
        second = Examination(own, first.target, plan, is_second=True, confinement=confinement).watch()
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

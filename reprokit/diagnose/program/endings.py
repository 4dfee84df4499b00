"""What it means when a program hangs, dies or fails: which call is at fault, and whether the compiler is."""

from __future__ import annotations

import re
import time
from dataclasses import replace
from functools import partial

from reprokit.diagnose.program.explain import bare_finding
from reprokit.diagnose.program.launch import Launch
from reprokit.diagnose.program.ranks import Rank, first_to_end, first_to_stall
from reprokit.diagnose.program.recording import GraphCall, Item, Recording
from reprokit.diagnose.program.second_runs import ANOTHER_WAY, REFUSED, run_again, was_refused
from reprokit.diagnose.rounding import explain_rounding
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case
from reprokit.model.errors import Cancelled, CannotTest
from reprokit.model.outcome import COST, DYNAMO, EAGER, EXPORTING, Divergence, Kind, Outcome, is_compiling, ladder
from reprokit.model.reasons import Reason
from reprokit.pool.client import FIRST_TIMEOUT, death_as_divergence
from reprokit.protocol import events
from reprokit.protocol.confinement import Confinement
from reprokit.protocol.inbox import Phase, Plan, Status

START_UP = 120  # seconds that a script may take to its next compiled call, beyond the timeout
_LAST_LINES = 16  # which hold the message of torch.testing.assert_close
_COMPARES_NUMBERS = re.compile(r"(?i)close|equal|approx|toleran|diff|\babs\b|\berr(or)?\b|[ar]tol")
_PATIENCE_BY_DEFAULT = 6  # timeouts, where the user has set none


class Endings:
    def __init__(self, tester: Tester, launch: Launch, recording: Recording) -> None:
        self.tester, self.launch, self.recording = tester, launch, recording
        self.ledger = tester.findings.ledger
        self.missed_call: int | None = None  # in which the program died, unrecorded
        self._silence: Divergence | None = None
        self._failed_again = False  # in the latest second run
        self._stalled: str | None = None  # says which rank the others wait for
        self._overdue: set[tuple[int, float]] = set()
        self._backward_failures: list[tuple[GraphCall, Divergence]] = []
        self._accounted: list[events.BackwardFailed] = []

    # While it runs

    def look_for_hangs(self) -> bool:
        """Presume that an overdue call hangs, and tell whether there is a new one for workers to try."""
        options, now = self.tester.client.options, time.monotonic()
        timeout, statuses, found = options.timeout or FIRST_TIMEOUT, self.recording.statuses(), False
        for process, status in statuses.items():
            if status.phase == Phase.OUTSIDE or now - status.since < timeout or not self.recording.is_alive(process):
                continue
            if process in (ranks := self.launch.ranks()) and len(ranks) > 1:
                first = first_to_stall(ranks, statuses)
                self._stalled = _describe_stall(ranks[first], statuses.get(first, Status()))
                if process != first or status.phase == Phase.WAITING:  # it is no fault of its own
                    self._give_up_on_ranks(now - status.since, statuses.get(first, Status()))
                    continue
            hang = Divergence(EAGER, Kind.TIMEOUT, f"no result after {timeout:g} s")
            if (process, status.since) not in self._overdue:
                self._overdue.add((process, status.since))
                found |= self._blame(process, status, hang, is_presumed=True)
            elif now - status.since > timeout + FIRST_TIMEOUT and options.timeout:  # its start-up does not count
                self._blame(process, status, hang, is_presumed=False)
                self.launch.stop()
        longest = START_UP + timeout * (1 if options.timeout else _PATIENCE_BY_DEFAULT)
        last_sign = max([self.recording.last_heard, *(status.since for status in statuses.values())])
        is_idle = all(status.phase == Phase.OUTSIDE for status in statuses.values())
        if is_idle and now - last_sign > longest and not self.launch.target.command:
            self.recording.last_heard = now
            if options.timeout or self.launch.is_disposable():
                message = f"it made no compiled call for {longest:g} s; --timeout waits longer"
                self._silence = Divergence(EAGER, Kind.TIMEOUT, message)
                self.launch.stop()
        return found

    def _give_up_on_ranks(self, waited: float, first: Status) -> None:
        timeout = self.tester.client.options.timeout
        if timeout and waited > timeout + FIRST_TIMEOUT and first.phase in (Phase.OUTSIDE, Phase.WAITING):
            self.ledger.omit_run(Reason.UNEXPLAINED, f"the job hangs: {self._stalled}.")
            self.launch.stop()

    def account_for_backward_failures(self) -> None:
        for event in self.recording.others:
            if isinstance(event, events.BackwardFailed) and event not in self._accounted:
                self._accounted.append(event)
                self._blame_backward(None, event.failure)

    def _blame(self, process: int, status: Status, failure: Divergence, is_presumed: bool) -> bool:
        if status.phase == Phase.BACKWARD:
            return self._blame_backward(process, replace(failure, phase="backward"))
        items: list[Item] = [call for _, call in self.recording.graph_calls() if call.graph == status.graph]
        items += self.recording.whole_calls.values()
        running = [item for item in items if item.call.process == process and (item.ended is None or item.is_presumed)]
        for item in running:
            item.fail(failure, is_presumed)
        if not (running or is_presumed):
            self.missed_call = status.calls - 1
        return bool(running)

    def _blame_backward(self, process: int | None, failure: Divergence) -> bool:
        """A backward pass also runs the user's own code, so only workers or an uncompiled run can say whose it is."""
        if self.tester.client.options.backward is False:
            return False
        pairs = [(graph, call) for graph, call in self.recording.graph_calls() if process in (None, call.call.process)]
        latest = {graph: call for graph, call in pairs if graph.differentiable}
        calls = [call for _, call in pairs if call.in_backward] or list(latest.values())[-4:]
        for graph, call in pairs:
            if call in calls:
                graph.presume_a_backward_pass()
                call.fail(failure, is_presumed=True)
                self._backward_failures.append((call, failure))
        return bool(calls)

    # Once it has ended

    def account_for_the_end(self) -> None:
        """Blame the calls that were running when their processes ended."""
        launch, ending = self.launch, self.launch.ending
        assert ending
        if ending.killed_from_outside and not launch.was_stopped:
            raise CannotTest(f"{launch.target.name} was ended by {ending.cause}. If memory ran out, free some.")
        if problem := self.recording.event(events.MachineProblem):
            self.ledger.omit_run(Reason.MACHINE, problem.message)
        ranks, statuses = launch.ranks(), self.recording.statuses()
        if launch.target.recording and launch.was_stopped and len(ranks) > 1:  # as by its scheduler
            first = first_to_stall(ranks, statuses)
            self.ledger.omit_run(
                Reason.UNEXPLAINED,
                f"the job did not end: {_describe_stall(ranks[first], statuses.get(first, Status()))}.",
            )
        elif self._stalled and (ending.status or launch.was_stopped):
            self.tester.findings.note(self._stalled)
        elif ending.status and (text := first_to_end(ranks)):
            self.tester.findings.note(text)
        for process, status in statuses.items():
            if status.phase not in (Phase.OUTSIDE, Phase.WAITING) and not launch.was_stopped:
                # Programs end their own threads and children in the middle of a call.
                is_sure = (
                    process == launch.pid and bool(ending.status) and not self.recording.event(events.ScriptFailed)
                )
                self._blame(process, status, death_as_divergence(EAGER, ending), is_presumed=not is_sure)
                if (
                    not is_sure
                    and ending.status
                    and status.phase == Phase.FORWARD
                    and not self._has_failed_item(process)
                ):
                    self.missed_call = status.calls - 1

    def _has_failed_item(self, process: int) -> bool:
        items: list[Item] = [*(call for _, call in self.recording.graph_calls()), *self.recording.whole_calls.values()]
        return any(item.failure and item.call.process == process for item in items)

    def _failure(self, launch: Launch, recording: Recording) -> tuple[Divergence, str] | None:
        if failed := recording.event(events.ScriptFailed):
            return failed.failure, failed.where
        if launch.ending and launch.ending.status and not launch.was_stopped:
            message = f"it ends with {launch.ending.cause}"
            return Divergence(EAGER, Kind.CRASH, message, exception=launch.ending.cause), launch.target.name
        return None

    def last_words(self) -> str | None:
        """Return what the program said as it failed, if it did."""
        failed = self._failure(self.launch, self.recording)
        return "".join([*self.launch.last_lines, failed[0].detail]) if failed else None

    def early_end(self) -> str | None:
        failure, where = self._failure(self.launch, self.recording) or (self._silence, self.launch.target.name)
        if failure is None:
            return None
        return f"the script ended early at {where} ({failure.message}); later calls were not tested"

    def judge_failure(self) -> str | None:
        """Decide whose fault it is that the program failed. Return why its later calls were not tested, if so."""
        findings, failed = self.tester.findings, self._failure(self.launch, self.recording)
        failure, where = failed or (self._silence, self.launch.target.name)
        if failure is None:
            if self.launch.target.inbox and self._backward_failures and not findings.blames_compiler():  # a test's
                text = f"its backward pass fails ({self._backward_failures[0][1].message}), but not in a replay."
                self.ledger.omit_run(Reason.UNEXPLAINED, f"{text} `reprokit check FILE::TEST` tells whose fault it is.")
            return None
        early = self.early_end()
        first = findings.first
        is_explained = first and first.table.verdict and not first.table.verdict.is_warning
        if not failed or is_explained or self.ledger.obstacle or self._was_outside_the_options():
            return early
        fails = f"{where} fails ({failure.message}), though no call that was compared diverges"
        attempt = partial(self._run_again, replace(self.launch.plan, all_uncompiled=True), failure, where)
        if problem := run_again(self.tester, self.launch, "whether it also fails without the compiler", attempt):
            self.ledger.omit_run(
                Reason.UNEXPLAINED, f"{fails}. Whether it does without the compiler is not known: {problem}."
            )
        elif not (self._failed_again or self._fails_by_rounding(failure, where)):
            advice = "" if self._compared_all() else " --every-call compares all calls."
            self._blame_the_compiler(failure, where, f"{fails}, and it does not without the compiler.{advice}")
        return early

    def _compared_all(self) -> bool:
        coverage = self.ledger.coverage(self.recording.calls)
        return coverage.compared >= coverage.calls

    def _fails_by_rounding(self, failure: Divergence, where: str) -> bool:
        """Tell whether it is an assertion about numbers, and all results before it differ by rounding alone."""
        findings, words = self.tester.findings, f"{failure.message} {failure.site}"
        if failure.kind is Kind.CRASH:  # of a command, only the exit status and the output are known
            words = "".join(list(self.launch.last_lines)[-_LAST_LINES:])
        if not (
            "AssertionError" in f"{failure.exception} {words}"
            and _COMPARES_NUMBERS.search(words)
            and self._compared_all()
        ):
            return False
        self.tester.progress.step("measuring the rounding")
        rounding = explain_rounding(self.tester.client, (entry.table for entry in findings.tested))
        if rounding and rounding.errors.difference and not rounding.errors.exceeds_rounding:
            findings.rounding = replace(rounding, failed_assertion=where)
        return findings.rounding is not None

    def _was_outside_the_options(self) -> bool:
        """Tell whether a call failed in a stage that the user has left out, or a repro has only shown its cost."""
        if (repro := self.launch.target.repro) and repro.stage == COST:
            return True
        return (
            bool(self.tester.findings.tested)
            and any(call.failure for call in self.recording.whole_calls.values())
            and (self.tester.client.options.only_fake or bool(self.tester.client.options.judge))
        )

    def _earliest_stage(self, backend: str, failure: Divergence, where: str) -> str:
        """Run the program with each earlier stage as its backend, until one fails as it did."""
        plan = self.launch.plan
        for stage in filter(is_compiling, ladder(backend)[:-1]) if backend not in EXPORTING else ():
            options = replace(plan.setup.options, backend="eager" if stage == DYNAMO else stage)
            attempt = partial(
                self._run_again, replace(plan, setup=replace(plan.setup, options=options)), failure, where
            )
            if run_again(self.tester, self.launch, f"whether it fails with {stage} too", attempt):
                break
            if self._failed_again:
                return stage
        return backend

    def _run_again(self, plan: Plan, failure: Divergence, where: str, confinement: Confinement | None) -> str | None:
        """Learn whether the program fails under this plan too, or return why that could not be learnt."""
        client, first, plan = self.tester.client, self.launch, replace(plan, last_call=None)
        with type(first)(client, first.target, plan, None, confinement) as launch:
            recording = Recording(client, launch.inbox)
            launch.stop_recording()
            deadline = time.monotonic() + FIRST_TIMEOUT + 10 * first.seconds
            while not launch.has_ended(0.1) and time.monotonic() < deadline:
                if client.cancelled():
                    raise Cancelled
        recording.take_parcels()
        again = self._failure(launch, recording)
        self._failed_again = again is not None
        if again is None:
            return None if recording.calls >= self.recording.calls else ANOTHER_WAY
        if was_refused(first, launch):
            return REFUSED
        # An exit status says nothing of where a command failed, but its number of calls does.
        is_same_place = again[1] == where and (not first.target.command or recording.calls == self.recording.calls)
        return None if again[0].exception == failure.exception and is_same_place else ANOTHER_WAY

    def _blame_the_compiler(self, ending: Divergence, where: str, otherwise: str) -> None:
        graphs = {call: graph for graph, call in self.recording.graph_calls()}
        for call, failure in self._backward_failures[-1:]:
            if (graph := graphs.get(call)) and graph.runs_backend and isinstance(graph.template, Case):
                backend = graph.template.settings.backend
                earliest = replace(failure, stage=self._earliest_stage(backend, ending, where), line=None)
                table = bare_finding(self.tester, backend, replace(failure, stage=backend))
                table = table.with_outcome(Outcome.diverged(earliest))
                return self.tester.findings.add(call.position, str(call.call), table)
        return self.ledger.omit_run(Reason.UNEXPLAINED, otherwise)

    def why_no_call(self) -> str:
        name, failed = self.launch.target.name, self._failure(self.launch, self.recording)
        has_gpu = self.tester.client.has_gpu  # which raises if torch itself is the problem
        if problems := self.launch.problems():
            return problems[0]
        failure, where = failed or (self._silence, name)
        if failure is None and self.launch.target.command:
            return f"{name} made no compiled call. A Python is not seen if it has -I, -E or -S, or loses PYTHONPATH."
        if failure is None:
            return f"{name} ended before it called a model. Make it reach a compiled call."
        text = f"{where} fails before any model is called: {failure.message}."
        if failure.exception in ("ModuleNotFoundError", "ImportError"):
            return f"{text} Install what it imports for the Python that runs reprokit."
        if not has_gpu and any(word in failure.message for word in ("CUDA", "NVIDIA")):
            return f"{text} It needs a CUDA device and this machine has none: run it on one that has."
        if re.search(r"\b(LOCAL_)?RANK\b|\bWORLD_SIZE\b", failure.message):
            return f"{text} If it is a script for torchrun, use: reprokit check -- torchrun --nproc-per-node N ..."
        if failure.exception == "EOFError":
            return f"{text} It gets no standard input: let it read a file."
        if failure.exception == "SystemExit":
            return f"{text} If it needs arguments, put them after --."
        return f"{text} Make it run {'without reprokit' if self.launch.target.command else 'under plain python'} first."


def _describe_stall(rank: Rank, status: Status) -> str:
    if status.phase == Phase.WAITING:
        return f"all ranks wait for collectives, rank {rank.number} first"
    where = f"after {status.calls} compiled call(s)" if status.phase == Phase.OUTSIDE else f"in call {status.calls}"
    return f"rank {rank.number} stopped first, {where}, and the others wait for it"

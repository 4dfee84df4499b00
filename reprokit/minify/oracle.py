"""Test whether a candidate shows the pinned failure. Each answer is cached, on disk too."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reprokit.minify.edit import Answer, Trial
from reprokit.minify.state import Journal
from reprokit.model.case import Case, Source
from reprokit.model.classification import Classification
from reprokit.model.errors import OutOfMemory, Unsupported
from reprokit.model.margins import Margin
from reprokit.model.outcome import EAGER, FAKE, Divergence, Kind, Outcome, is_as_grave, ladder, same_failure
from reprokit.pool.client import Client, Query
from reprokit.pool.recorder import ValueRecorder
from reprokit.protocol.jobs import LaunchesAreValid

_FIXED_COST = 10  # what any compilation costs, in ops
_SLOWER_AT_MOST, _SHORTEST_TIMEOUT = 5, 60


class Oracle(ValueRecorder):
    def __init__(self, client: Client, table: Classification, first: Case, journal: Journal) -> None:
        assert table.verdict and table.case
        super().__init__(client)
        self.journal = journal
        self.pinned = table.verdict
        self.trials = 1  # more for a failure that shows only sometimes
        self.without_kernels = False  # Inductor's graphs are interpreted, which builds nothing
        self.guarded: list[str] = []  # earlier stages that `test` requires a candidate to pass
        self.others: dict[Any, Divergence] = {}
        in_eager = table.outcome(EAGER).divergence
        self._eager_signature = in_eager.signature if in_eager and in_eager.call <= self.pinned.call else None
        self._first_seconds, self._first_ops = table.outcome(self.pinned.stage).seconds, table.case.program.ops
        self._first_eager_seconds = table.outcome(EAGER).seconds
        self._first_digest, self.earlier_stages = first.digest, self._stages_before(table)
        self._eager_outcomes: dict[str, Outcome | None] = {}
        self._lock = threading.Lock()

    def timeout(self, case: Case) -> float:
        if self.pinned.kind != Kind.TIMEOUT:
            return max(_SHORTEST_TIMEOUT, _SLOWER_AT_MOST * self._first_seconds)
        # Every hang costs the whole wait, so the wait shrinks with the graph.
        share = (case.program.ops + _FIXED_COST) / (self._first_ops + _FIXED_COST)
        return round(min(self._first_seconds, max(self._first_seconds * share, _SHORTEST_TIMEOUT / 2)))

    def _eager_timeout(self, case: Case) -> float:
        """An edit can make a loop endless, and most such candidates are met in eager."""
        has_loops = isinstance(case.program, Source) or any(node.op == "while_loop" for node in case.graph.all_nodes())
        if not has_loops or self.pinned.stage == EAGER:
            return self.timeout(case)
        return max(_SHORTEST_TIMEOUT / (2 if case.uses_cuda else 12), _SLOWER_AT_MOST * self._first_eager_seconds)

    def _stages_before(self, table: Classification) -> list[str]:
        """Return the healthy stages before the pinned one, if a repro must pass them too.

        A failure with no exception to identify it could turn into an earlier stage's unnoticed.
        """
        stages = ladder(table.case.settings.backend if table.case else "")
        stages = stages[2 : stages.index(self.pinned.stage)] if self.pinned.stage in stages else ()
        healthy = [stage for stage in stages if table.outcome(stage).status == "ok"]
        return healthy if self.pinned.kind not in (Kind.ERROR, Kind.TIMEOUT) else []

    def test(self, case: Case, obsolete: Callable[[], bool] = lambda: False) -> Trial:
        trial = self._at_pinned_stage(case, obsolete)
        if trial.answer is Answer.FAILS and not all(self._passes(case, stage, obsolete) for stage in self.guarded):
            return Trial(Answer.OTHER, None, trial.queries)
        return trial

    def slips_to(self, case: Case) -> str | None:
        """Return an earlier stage that the first case passes and this one does not."""
        stages = self.earlier_stages if case.digest != self._first_digest else []
        return next((stage for stage in stages if not self._passes(case, stage, lambda: False)), None)

    def _key(self, case: Case) -> str:
        return f"{self.pinned.label} {self.journal.digest(case)}"

    def _passes(self, case: Case, stage: str, obsolete: Callable[[], bool]) -> bool:
        key = f"{self._key(case)} at {stage}"
        trial = self.journal.get(key) or self._at_earlier_stage(case, stage, obsolete)
        self.journal.put(key, trial)
        return trial.answer is Answer.PASSES

    def _at_earlier_stage(self, case: Case, stage: str, obsolete: Callable[[], bool]) -> Trial:
        query = Query(timeout=self.timeout(case), cancelled=_cancellation(case, obsolete))
        with suppress(Unsupported, OutOfMemory):
            if eager := self._eager(case):
                found = self.client.run(case, stage, eager, query).divergences
                if not any(is_as_grave(divergence, self.pinned) for divergence in found):
                    return Trial(Answer.PASSES)
                self._note_others(found)
                return Trial(Answer.OTHER)
        return Trial(Answer.INVALID)

    def _at_pinned_stage(self, case: Case, obsolete: Callable[[], bool]) -> Trial:
        key = self._key(case) + " without kernels" * self.without_kernels
        if known := self.journal.get(f"{key} {self.trials}"):
            return known
        cancelled, queries = _cancellation(case, obsolete), 0
        for number in range(self.trials):
            query = Query(self.pinned, self.timeout(case), number > 0, cancelled, without_kernels=self.without_kernels)
            trial = self._once(case, query)
            queries += trial.queries
            if trial.answer is not Answer.PASSES or obsolete():
                break
        trial = replace(trial, queries=queries)
        if self.trials == 1 or not obsolete():
            self.journal.put(f"{key} {self.trials}", trial)
        return trial

    def rate(self, case: Case, runs: int, jobs: int) -> int:
        """Run the case `runs` times, each in a new worker, and return how many runs fail."""

        def fails(run: int) -> bool:
            key = f"{self._key(case)} run {run}"
            trial = self.journal.get(key) or self._once(case, Query(self.pinned, self.timeout(case), fresh=True))
            self.journal.put(key, trial)
            return trial.answer is Answer.FAILS

        with ThreadPoolExecutor(jobs) as threads:
            return sum(threads.map(fails, range(runs)))

    def _once(self, case: Case, query: Query) -> Trial:
        stage = self.pinned.stage
        eager = self._eager(case, fresh=query.fresh and stage == EAGER)
        as_before = self._as_before(eager)
        if eager is None or (eager.divergence and not as_before):
            return Trial(Answer.INVALID, hung=bool(eager and _hangs(eager)))
        if not as_before and (stage == EAGER or self.pinned.kind == Kind.MISSING_ERROR):
            return Trial(Answer.PASSES, queries=int(stage == EAGER))
        try:
            outcome = eager if stage == EAGER else self.client.run(case, stage, eager, query)
        except (Unsupported, OutOfMemory):
            return Trial(Answer.INVALID, queries=1)
        found = outcome.divergences if stage == FAKE or self.may_follow_from(outcome) else outcome.divergences[:1]
        same = next(filter(self._is_pinned, found), None)
        if same and (as_before or stage == FAKE):
            return Trial(Answer.FAILS, same, 1)
        self._note_others(found)
        return Trial(Answer.OTHER if found else Answer.PASSES, None, 1, _hangs(outcome))

    def _note_others(self, found: Iterable[Divergence]) -> None:
        with self._lock:
            self.others.update({d.signature: d for d in found if not same_failure(d, self.pinned)})

    def may_follow_from(self, outcome: Outcome) -> bool:
        """Return whether the outcome has wrong values that may cause the pinned wrong gradients or mutations.

        Such values can be too small to show in a loss, and show once the graph is cut.
        """
        first = outcome.divergence
        return first is not None and first.kind == Kind.VALUES and self.pinned.kind in (Kind.GRADIENTS, Kind.MUTATION)

    def _is_pinned(self, divergence: Divergence) -> bool:
        return (
            same_failure(divergence, self.pinned)
            and divergence.matches(self.client.options.match)
            and divergence.severity >= min(self.pinned.severity / 2, Margin.KEPT_IN_A_REPRO)
            and (divergence.renderable or not self.pinned.renderable)
            and divergence.expects_non_finite <= self.pinned.expects_non_finite  # a reader would blame the inputs
        )

    def _eager(self, case: Case, fresh: bool = False) -> Outcome | None:
        if fresh or case.digest not in self._eager_outcomes:
            try:
                pinned = self.pinned if self.pinned.stage == EAGER else None
                outcome = self.client.run(case, EAGER, query=Query(pinned, self._eager_timeout(case), fresh))
            except (Unsupported, OutOfMemory):
                outcome = None
            self._eager_outcomes[case.digest] = outcome
        return self._eager_outcomes[case.digest]

    def _as_before(self, eager: Outcome | None) -> bool:
        return eager is not None and (eager.divergence and eager.divergence.signature) == self._eager_signature

    # Probes for the passes

    def failing_line(self, case: Case) -> int | None:
        eager = self._eager(case)
        if eager is not None and eager.divergence is None:
            return None
        return (eager and eager.divergence and eager.divergence.line) or 0

    def launches_are_valid(self, case: Case, reach: int) -> bool:
        with suppress(Unsupported):
            return bool(self.client.case_job(case, LaunchesAreValid(self.client.stage_run(case), reach)))
        return False

    def behaves_as_before(self, case: Case) -> bool:
        return self._as_before(self._eager(case))


def _cancellation(case: Case, obsolete: Callable[[], bool]) -> Callable[[], bool]:
    """A new worker is cheap on a CPU. On a GPU, letting a stale query finish costs less."""
    return (lambda: False) if case.uses_cuda else obsolete


def _hangs(outcome: Outcome) -> bool:
    return outcome.divergence is not None and outcome.divergence.kind == Kind.TIMEOUT

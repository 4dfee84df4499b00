"""The reducer, which alone owns the best case, the order of attempts and their count."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from reprokit.minify.edit import Answer, Context, Edit, Pass, Trial
from reprokit.model.case import Case
from reprokit.model.graph import Graph
from reprokit.model.outcome import Divergence

Test = Callable[[Case, Callable[[], bool]], Trial]  # the callable tells whether the answer is still wanted

STALL_LIMIT = 1200  # attempts in a row without progress, after which a pass is given up
_COST_OF_A_HANG = 300
_COST_OF_A_LOOP = 400  # its bodies are traced many times, and each has kernels of its own


@dataclass(frozen=True)
class Step:
    case: Case
    failure: Divergence | None
    queries: int
    topic: str | None = None


@dataclass(frozen=True)
class Attempt:
    pass_name: str
    edit: Edit
    case: Case


class Reducer:
    """Applies the edits that keep the failure.

    Queries run speculatively in parallel, but their answers count in order, so `jobs` never changes the result.
    """

    def __init__(
        self,
        case: Case,
        test: Test,
        context: Context,
        jobs: int = 1,
        on_answer: Callable[[str, bool], None] = lambda pass_name, improved: None,
    ) -> None:
        self.test, self.context, self.jobs, self.on_answer = test, context, jobs, on_answer
        self.history = [Step(case, context.failure, 0)]
        self.queries = 0
        self.accepted_seconds = 0.0  # of the queries that kept the failure, each of which waits for the one before
        self.needs: list[str] = []  # of the best case
        self._futile: Counter[str] = Counter()
        self._counted: set[str] = set()
        self._seconds: dict[str, float] = {}
        self._passing: list[Edit] = []

    @property
    def best(self) -> Case:
        return self.history[-1].case

    @property
    def has_stalled(self) -> bool:
        return any(map(self._is_given_up, self._futile))

    def _is_given_up(self, pass_name: str) -> bool:
        return self._futile[pass_name] >= STALL_LIMIT

    def reduce(self, phases: Sequence[Sequence[Pass]]) -> None:
        """Sweep through the phases until a whole sweep changes nothing, or has had to give up a pass."""
        with ThreadPoolExecutor(self.jobs) as threads:
            while True:
                self.context.rejected, self.context.accepted = {}, {}
                self._passing, steps = [], len(self.history)
                for passes in phases:
                    while self._improve(threads, passes):
                        pass
                self.context.sweep += 1
                if len(self.history) == steps or self.has_stalled:
                    return

    def start_over(self) -> None:
        """Go back to the first case. A case that is tested again is not counted again."""
        del self.history[1:]
        self.context.failure, self.context.sweep, self.needs = self.history[0].failure, 0, []
        self._futile.clear()

    def confirm_best(self) -> bool:
        """Test the best case again, after the test has changed, and take its failure as that test sees it."""
        if is_failing := (trial := self.test(self.best, lambda: False)).answer is Answer.FAILS:
            self.history[-1] = replace(self.history[-1], failure=trial.divergence)
            self.context.failure = trial.divergence
        return is_failing

    def ask(self, cases: Sequence[Case]) -> list[Answer]:
        """Test cases without making any of them the best, and return the answers."""
        with ThreadPoolExecutor(self.jobs) as threads:
            trials = list(threads.map(lambda case: self.test(case, lambda: False), cases))
        for case, trial in zip(cases, trials, strict=True):
            self._count(case, trial)
        return [trial.answer for trial in trials]

    def _improve(self, threads: ThreadPoolExecutor, passes: Sequence[Pass]) -> bool:
        attempts = self._attempts(self.best, passes)
        pending: deque[tuple[Attempt, Future[Trial]]] = deque()
        obsolete = threading.Event()
        try:
            while True:
                while self._has_room(pending) and (attempt := next(attempts, None)):
                    pending.append((attempt, threads.submit(self._try, attempt, obsolete.is_set)))
                if not pending:
                    return False
                if not pending[0][1].done():
                    wait([future for _, future in pending if not future.done()], return_when=FIRST_COMPLETED)
                    continue
                attempt, future = pending.popleft()
                is_wanted = not (self._already_rejected(attempt.edit) or self._is_given_up(attempt.pass_name))
                if is_wanted and self._take(attempt, future.result()):
                    return True
        finally:
            obsolete.set()
            for _, future in pending:
                future.cancel()

    def _has_room(self, pending: deque[tuple[Attempt, Future[Trial]]]) -> bool:
        done = [future for _, future in pending if future.done()]
        if (pending and pending[0][1] in done) or any(f.exception() or f.result().answer is Answer.FAILS for f in done):
            return False
        return len(pending) - len(done) < self.jobs

    def _attempts(self, case: Case, passes: Sequence[Pass]) -> Iterator[Attempt]:
        proposed = set()
        for propose in passes:
            name = propose.__name__.replace("_", " ")
            for edit in propose(case, self.context):
                if self._is_given_up(name):
                    break
                if edit.key in proposed or self._already_rejected(edit):
                    continue
                proposed.add(edit.key)
                candidate = edit.build()
                if candidate is not None and candidate.size < case.size and _has_a_race(candidate) <= _has_a_race(case):
                    yield Attempt(name, edit, candidate)

    def _already_rejected(self, edit: Edit) -> bool:
        """Return whether this sweep has already shown that the edit loses the failure."""
        if edit.key in self.context.rejected:
            return True
        # Failures are not monotonic, so the later sweeps, which prove the fixed point, infer nothing.
        return (
            self.context.sweep == 0
            and edit.keeps is not None
            and any(edit.keeps <= (known.keeps or set()) and known.bridged >= edit.bridged for known in self._passing)
        )

    def _try(self, attempt: Attempt, obsolete: Callable[[], bool]) -> Trial:
        start, trial = time.monotonic(), self.test(attempt.case, obsolete)
        if trial.answer is Answer.FAILS and attempt.edit.reseed:
            again = self.test(attempt.case.with_settings(seed=attempt.case.settings.seed + 1), obsolete)
            chosen = trial if again.answer is Answer.FAILS else again
            trial = Trial(chosen.answer, chosen.divergence, trial.queries + again.queries)
        self._seconds[attempt.case.digest] = time.monotonic() - start
        return trial

    def _take(self, attempt: Attempt, trial: Trial) -> bool:
        edit, improved = attempt.edit, trial.answer is Answer.FAILS
        self._count(attempt.case, trial)
        cost = _COST_OF_A_HANG if trial.hung else _COST_OF_A_LOOP if trial.queries and _is_slow(attempt.case) else 1
        # Where each query is slow, only the loss of an op is worth more of them.
        is_progress = improved and (cost != _COST_OF_A_LOOP or attempt.case.program.ops < self.best.program.ops)
        self._futile[attempt.pass_name] = 0 if is_progress else self._futile[attempt.pass_name] + cost
        if improved:
            self.history.append(Step(attempt.case, trial.divergence, self.queries, edit.topic))
            self.accepted_seconds += self._seconds[attempt.case.digest]
            self.context.failure, self.needs = trial.divergence, []
            if edit.chunk:
                self.context.accepted[edit.chunk.search] = edit.chunk
        else:
            self.context.rejected[edit.key] = trial.answer
        if trial.answer is Answer.PASSES:
            if edit.keeps is not None:
                self._passing.append(edit)
            if edit.needs and edit.needs not in self.needs:
                self.needs.append(edit.needs)
        self.on_answer(attempt.pass_name, improved)
        return improved

    def _count(self, case: Case, trial: Trial) -> None:
        if case.digest not in self._counted:
            self._counted.add(case.digest)
            self.queries += trial.queries


def _has_a_race(case: Case) -> bool:
    """A worker's collectives end at once, so no query would show it."""
    return isinstance(case.program, Graph) and case.program.has_a_race


def _is_slow(case: Case) -> bool:
    """Tell whether the case differentiates through a scan, which takes several times as long as any other query."""
    nodes = case.program.all_nodes() if isinstance(case.program, Graph) and case.settings.backward else ()
    return any(node.op in ("scan", "map_impl") for node in nodes)

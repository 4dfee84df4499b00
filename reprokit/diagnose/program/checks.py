"""Test recorded calls against eager, and find a case for what differs. Graphs and whole calls go the same way."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from reprokit.diagnose.program.ahead import Ahead, Task
from reprokit.diagnose.program.explain import bare_finding
from reprokit.diagnose.program.recording import Item
from reprokit.diagnose.tester import Tester
from reprokit.model.case import Case, Settings
from reprokit.model.classification import Classification
from reprokit.model.errors import Cancelled
from reprokit.model.outcome import BUILTIN_STAGES, DYNAMO, EXPORTING, Divergence
from reprokit.model.reasons import Check, Omission, Reason
from reprokit.pool.client import Client
from reprokit.protocol.jobs import StageRun
from reprokit.protocol.replay_jobs import Compared, CompareWithEager
from reprokit.render.names import in_users_terms, with_names

Recorded = TypeVar("Recorded", bound=Item)

_BATCH = 64
_CASTING_ANEW = {*BUILTIN_STAGES, *EXPORTING} - {DYNAMO}
_STALE = "If a weight is changed inside an autocast block, eager too keeps using its old cast."

_log = logging.getLogger(__name__)


class Subject(ABC, Generic[Recorded]):
    """A graph, or a compiled function with the Python around its graphs."""

    checks: tuple[Check, ...]  # that a comparison of its real results earns
    if_unsupported: Reason  # why those do not run where a call cannot be replayed

    def __init__(self, tester: Tester, ahead: Ahead) -> None:
        self.tester, self.client, self.ahead = tester, tester.client, ahead
        self.findings, self.ledger = tester.findings, tester.findings.ledger
        self.is_contended = False  # a difference has turned out to be another thread's doing

    @abstractmethod
    def replays(self, calls: list[Recorded]) -> Iterator[tuple[list[Recorded], Case, StageRun]]:
        """Group the calls that can be compared with eager, each group with its case and its run."""

    @abstractmethod
    def is_settled(self, call: Recorded) -> bool:
        """Tell whether a finding makes the call not worth a look."""

    @abstractmethod
    def take_in(self, call: Recorded, answer: Compared) -> list[Divergence]:
        """Enter a comparison, and return the differences that are still to be explained."""

    @abstractmethod
    def explain_failure(self, call: Recorded, failure: Divergence) -> Classification | None:
        """Return the table for a call that raised, crashed or hung, unless another one has it."""

    @abstractmethod
    def case_showing(self, call: Recorded, seen: Divergence) -> Classification | None: ...

    @abstractmethod
    def excuse(self, call: Recorded, seen: Divergence) -> Omission | None:
        """Say why a difference that no case shows is no finding, if it is none."""

    @abstractmethod
    def backend(self, call: Recorded) -> str: ...

    @abstractmethod
    def settings(self, call: Recorded) -> Settings: ...

    def add(self, call: Recorded, table: Classification) -> None:
        self.findings.add(call.position, str(call.call), table)

    def omit(self, call: Recorded, why: Omission | Reason, checks: Iterable[Check] | None = None) -> None:
        self.ledger.omit(call.call.where, self.checks if checks is None else checks, why, call.call.key)

    def check(self, calls: list[Recorded]) -> None:
        for start in range(0, len(calls), _BATCH):
            batch = calls[start : start + _BATCH]
            answers = self.against_eager([call for call in batch if not self.is_settled(call)])
            for call in batch:
                with self.ledger.attempt(call.call.where, self.checks, self.if_unsupported):
                    self._check_one(call, answers.get(call))

    def _check_one(self, call: Recorded, answer: Compared | None) -> None:
        if self.is_settled(call):
            return
        if call.failure:
            if table := self.explain_failure(call, call.failure):
                self.add(call, table)
            return
        answer = answer or Compared(omission=Omission(Reason.NOT_SAMPLED))
        if answer.excused:
            self.findings.amplifies_rounding(call.call.where, str(call.call), self.backend(call), answer.excused)
        if answer.is_contended and self.is_contended:
            return self.omit(call, Reason.OTHER_THREAD)
        if not (differences := self.take_in(call, answer)):
            return
        seen = differences[0]
        if (table := self.case_showing(call, seen)) and table.verdict:
            self.add(call, table)
        elif answer.is_contended:
            self.is_contended = True
            self.omit(call, Reason.OTHER_THREAD)
        elif excuse := self.excuse(call, seen) or self._stale_casts(call, seen):
            self.omit(call, excuse)
        else:
            self.add(call, bare_finding(self.tester, self.backend(call), *differences))

    def _stale_casts(self, call: Recorded, seen: Divergence) -> Omission | None:
        """Autocast's cache is in no case. AOTAutograd does without it, but another backend may run the graph as is."""
        settings = self.settings(call)
        if settings.autocast and seen.severity and settings.backend not in _CASTING_ANEW:
            return Omission(Reason.UNEXPLAINED, f"{call.call} differs from a new eager run ({seen.message}). {_STALE}")
        return None

    def comparisons(self, calls: list[Recorded]) -> Iterator[Task]:
        """Yield the comparisons that `check` will ask for, unless a finding comes first."""
        for start in range(0, len(calls), _BATCH):
            batch = [call for call in calls[start : start + _BATCH] if call.real and not self.is_settled(call)]
            yield from (partial(self._replayed, *replay) for replay in self.replays(batch))

    def against_eager(self, calls: Sequence[Recorded]) -> dict[Recorded, Compared]:
        """Compare the real results of the calls that have them. Each of those gets an answer."""
        replays = self.replays([call for call in calls if call.real])
        return {call: answer for replay in replays for call, answer in self._replayed(*replay).items()}

    def _replayed(self, group: list[Recorded], case: Case, run: StageRun) -> dict[Recorded, Compared]:
        return self.ahead.answer(tuple(group), partial(_compare, group, case, run), _are_plain)


def _are_plain(answers: dict[Recorded, Compared]) -> bool:
    return all(
        all(divergence.is_about_strides for divergence in answer.divergences)
        and not answer.excused
        and (answer.omission is None or answer.omission.reason is Reason.RANDOM_NUMBERS)
        for answer in answers.values()
    )


def _compare(group: list[Recorded], case: Case, run: StageRun, client: Client) -> dict[Recorded, Compared]:
    options, results = client.options, [call.real for call in group if call.real]
    results = [replace(each, cotangents={}) if options.backward is False else each for each in results]
    job = CompareWithEager(replace(run, rtol=options.rtol, atol=options.atol), tuple(results))
    events: list[object] = []
    missing = Omission(
        Reason.REPLAY_CRASHED, f"a call at {group[0].call.where} crashed or hung when it was run again in eager"
    )
    try:
        client.case_job(case, job, events.append)
    except Cancelled:
        raise
    except Exception as error:
        _log.info("real results could not be compared", exc_info=error)
        missing = Omission.of(error, Reason.CALL_UNSUPPORTED)
    given = {event.call: _named(event, case) for event in events if isinstance(event, Compared)}  # it may run twice
    return {call: given.get(at, Compared(omission=missing)) for at, call in enumerate(group)}


def _named(answer: Compared, case: Case) -> Compared:
    divergences = tuple(in_users_terms(divergence, case) for divergence in answer.divergences)
    return replace(answer, divergences=divergences, excused=answer.excused and with_names(answer.excused, case))

"""Watch one run of a program, and take in its recordings. What is done with them depends on the goal."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TypeVar

from reprokit.diagnose.program.endings import Endings
from reprokit.diagnose.program.launch import InProcessLaunch, Launch
from reprokit.diagnose.program.recording import Recording
from reprokit.diagnose.program.stored import StoredLaunch
from reprokit.diagnose.tester import Tester
from reprokit.model.errors import FULL_DISK, Cancelled, CannotTest
from reprokit.model.outcome import Kind
from reprokit.model.reasons import Check, Omission, Reason
from reprokit.protocol import events
from reprokit.protocol.confinement import Confinement
from reprokit.protocol.inbox import MOST_UNTESTED_BYTES, Plan
from reprokit.read.target import Target
from reprokit.report.ledger import WHOLE_RUN

SECONDS_TO_FINISH = 45  # that a script which has changed no file gets, once its verdict is known
_POLL_SECONDS = 0.1

Run = TypeVar("Run", bound="WatchedRun")


class WatchedRun:
    def __init__(
        self,
        tester: Tester,
        target: Target,
        plan: Plan,
        is_second: bool = False,
        confinement: Confinement | None = None,
    ) -> None:
        self.tester, self.client, self.target = tester, tester.client, target
        kind = StoredLaunch if target.recording else InProcessLaunch if target.live or target.inbox else Launch
        self.launch = kind(self.client, target, plan, None if is_second else tester.progress, confinement)
        self.recording = Recording(self.client, self.launch.inbox, expects_errors=target.has_passed)
        self.ledger = tester.findings.ledger
        self.endings = Endings(tester, self.launch, self.recording)
        self._verdict_since: float | None = None
        self._trouble: Exception | None = None

    def watch(self: Run) -> Run:
        with self.launch as launch:
            while not launch.has_ended(_POLL_SECONDS):
                if self.client.cancelled():
                    raise Cancelled
                try:
                    self._keep_up()
                except Cancelled:
                    raise
                except Exception as error:  # it is reprokit's trouble, and the program goes on
                    self._give_up(error)
                self._stop_if_pointless()
        if self._trouble:
            if not self.tester.findings.blames_compiler():
                raise self._trouble
            self.ledger.omit(WHOLE_RUN, [Check.RUN], Omission.of(self._trouble, Reason.UNSUPPORTED))
            return self
        self._take_news()
        self.endings.account_for_the_end()
        self._test_at_the_end()
        return self

    def _test_meanwhile(self, has_hang: bool) -> None:
        """A goal may test recordings while the program runs."""

    def _test_at_the_end(self) -> None:
        """And the rest of them afterwards."""

    def _keep_up(self) -> None:
        if self._trouble or self.recording.untested_bytes < MOST_UNTESTED_BYTES:
            self._take_news()
        has_hang = self.endings.look_for_hangs()
        if not self._trouble:
            self._test_meanwhile(has_hang)

    def _give_up(self, error: Exception) -> None:
        if self._trouble is None:
            self._trouble, self._verdict_since = error, time.monotonic()
            self.launch.stop_recording()
            self.tester.progress.step(f"nothing more is tested ({error}); {self.target.name} is still running")

    def _take_news(self) -> None:
        self.recording.take_parcels()
        if gave_up := self.recording.event(events.GaveUp):
            raise CannotTest(gave_up.message)
        self.endings.account_for_backward_failures()

    def _stop_if_pointless(self) -> None:
        launch, findings = self.launch, self.tester.findings
        if self.recording.event(events.Stopped) or findings.shows(Kind.TIMEOUT):
            return launch.stop()
        if findings.blames_compiler() and self._verdict_since is None:
            self._verdict_since = time.monotonic()
            assert findings.first
            self.tester.progress.step(f"found {findings.first.table.verdict}; {self.target.name} is still running")
        if self._verdict_since and time.monotonic() - self._verdict_since > SECONDS_TO_FINISH:
            self._verdict_since = float("inf")
            if launch.is_disposable():
                findings.note("the script had changed no file, and was stopped once its verdict was known")
                launch.stop()
        return None

    def account_for_the_calls(self) -> int:
        """Return how many were seen, and enter what may have hidden others."""
        if not (calls := self.recording.calls):
            raise CannotTest(self.endings.why_no_call())
        if (
            any(status.disk_full for status in self.recording.statuses().values())
            and not self.tester.findings.has_errors
        ):
            raise CannotTest(FULL_DISK)
        for problem in self.launch.problems():
            self.ledger.omit_run(Reason.NOT_OBSERVED, problem)
        return calls

    def opened(self) -> set[Path]:
        return {Path(path) for sort in ("opened", "changed") for path in self.launch.noted(sort)}

"""Record the compiled calls of each test as it runs, and put workers' questions to them before it is reported."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from reprokit.capture.script.entry import recorder_for_plan
from reprokit.commands.minify import minify
from reprokit.commands.running import reported
from reprokit.commands.suite.summary import DIVERGES, HEALTHY, NOT_CHECKED, WARNING, note_on
from reprokit.diagnose.program.launch import plan_for
from reprokit.diagnose.program.recording import RAISES_AS_EXPECTED
from reprokit.diagnose.program.unobserved import OwnChildrenWatch
from reprokit.minify.minification import Request
from reprokit.model.options import Options
from reprokit.model.outcome import EAGER, ON_PURPOSE, Divergence
from reprokit.model.paths import INBOX
from reprokit.pool.client import MAX_JOBS, Client
from reprokit.pool.pool import Pool, wait_for_the_background
from reprokit.protocol.environment import available_cores, installed_path
from reprokit.protocol.redaction import redact
from reprokit.protocol.store import key_of
from reprokit.read.target import Target
from reprokit.recorder import startup
from reprokit.report.progress import Progress
from reprokit.report.report import Report

_UNWATCHED = "its only graphs are those that torch captures for itself, as in torch.cond and torch._dynamo.export"
_LATE_BACKWARD = "its backward pass through a call that an earlier test or subtest made"
_IN_A_CHILD = "it uses torch in a new process, which `reprokit check FILE::TEST` would observe"


def folder_name(nodeid: str) -> str:
    """Name a test by its file, function and parameters, which may hold any text."""
    file, _, test = nodeid.partition("::")
    return re.sub(r"[^\w.-]+", "_", f"{Path(file).stem}-{test}", flags=re.ASCII)[:80].rstrip("_")


def _is_a_fault(finding: Divergence) -> bool:
    """A test that passes may well mean its code to take another path when it is compiled."""
    return not finding.is_warning and finding.gist != ON_PURPOSE


def _take_what_is_in_no_call() -> tuple[bool, bool]:
    """Tell whether there were graphs that torch captured for itself, and a late backward pass, since the last time."""
    if not (recorder := startup.recorder()):
        return False, False
    seen = recorder.has_unwatched_graphs, recorder.has_late_backward
    recorder.has_unwatched_graphs = recorder.has_late_backward = False
    return seen


class SuiteChecks:
    def __init__(self, config: pytest.Config) -> None:
        if INBOX in os.environ:
            raise pytest.UsageError("reprokit is watching this pytest already. Leave out --reprokit.")
        self._config, self._cwd = config, Path.cwd()
        self._problem: str | None = None
        self._folders: Counter[str] = Counter()
        self._calls_outside = 0
        self._examined: set[str] = set()
        self._pool = Pool()
        self._children = OwnChildrenWatch(self._pool.scratch)
        self._inbox = self._new_inbox()  # now, so that a fork which is the first to compile reports there too
        startup.watch_the_compiler(self._make_recorder, partial(setattr, self, "_problem"))

    def close(self) -> None:
        startup.stop_watching()
        self._children.close()
        self._pool.close()

    def _new_inbox(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="inbox-", dir=self._pool.scratch))

    def _target(self, name: str, inbox: Path) -> Target:
        return Target(self._cwd / "<test>", name, None, (), self._cwd, name, inbox=inbox)

    def _make_recorder(self) -> Any:
        plan = plan_for(Client.set_up(self._pool, self._pool.scratch, Options()), self._target("pytest", self._inbox))
        return recorder_for_plan(plan, self._inbox, installed_path())

    def _take_calls(self) -> tuple[Path, bool] | None:
        """Return the inbox with the calls of this process and its forks since the last time, and whether any raised."""
        recorder = startup.recorder()
        if not (any(self._inbox.glob("status-*")) or (recorder and recorder.outbox.calls)):
            return None
        taken, self._inbox = (self._inbox, bool(recorder and recorder.has_seen_an_error)), self._new_inbox()
        if recorder:
            recorder.start_over(self._inbox)
        return taken

    def _drop_calls(self) -> bool:
        if taken := self._take_calls():
            shutil.rmtree(taken[0], ignore_errors=True)
        return taken is not None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self) -> None:
        self._calls_outside += self._drop_calls()
        _take_what_is_in_no_call()
        self._children.take()

    # Outermost, so that xfail has had its say.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        if report.when == "setup" and report.passed:
            return  # its fixtures' calls count as the test's
        if self._problem and report.when == "call":
            note_on(report, NOT_CHECKED, self._problem)
        if commands := self._children.take():
            note_on(report, NOT_CHECKED, f"{_IN_A_CHILD}: {commands[0]}")
        has_unwatched_graphs, has_late_backward = _take_what_is_in_no_call()
        if has_late_backward:
            note_on(report, NOT_CHECKED, _LATE_BACKWARD)
        if self._calls_outside:
            self._calls_outside = 0
            note_on(report, NOT_CHECKED, "calls that were made before it, as modules were imported")
        if report.when == "teardown" or report.skipped or hasattr(report, "wasxfail"):
            if self._drop_calls():
                note_on(report, NOT_CHECKED, "its teardown" if report.when == "teardown" else "it is skipped or xfail")
        elif taken := self._take_calls():
            try:
                self._check(report, *taken)
            finally:
                shutil.rmtree(taken[0], ignore_errors=True)
        elif has_unwatched_graphs:
            note_on(report, NOT_CHECKED, _UNWATCHED)

    def _check(self, test: pytest.TestReport, inbox: Path, has_raised: bool) -> None:
        target = replace(self._target(test.nodeid, inbox), has_passed=test.passed, examined=set(self._examined))
        result = self._minified(test, target)
        if result.status == "healthy" and not result.verdict:
            self._examined |= target.examined or set()
        if test.passed and has_raised and result.status != "cannot_test":  # else its error says why
            note_on(test, NOT_CHECKED, RAISES_AS_EXPECTED)
        self._judge(test, result)

    def _minified(self, test: pytest.TestReport, target: Target) -> Report:
        request = Request(
            self._folder_for(test.nodeid),
            time_limit=self._config.getoption("reprokit_time_limit"),
            limits_the_check=False,
            force=True,
            workaround=True,
            with_test=False,  # the next run would collect it
            is_wanted=lambda verdict: test.failed or _is_a_fault(verdict),
        )
        # Under xdist the cores are shared. A healthy test is not run again and again for a rare failure.
        processes = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        jobs = min(max(available_cores() // processes, 1), MAX_JOBS) if processes > 1 else None
        work = partial(minify, self._pool, target, Options(jobs=jobs, repeat=1), request)
        result: Report = reported(lambda: work(Progress()))
        if result.interrupted:
            raise KeyboardInterrupt
        wait_for_the_background()  # suites look for threads that a test has left behind
        return result

    def _folder_for(self, nodeid: str) -> Path:
        self._folders[nodeid] += 1  # subtests and reruns are reported under one id
        digest = key_of(ascii((nodeid, self._folders[nodeid])).encode())[:6]
        return self._cwd / self._config.getoption("reprokit_output") / f"{folder_name(nodeid)}-{digest}"

    def _judge(self, test: pytest.TestReport, result: Report) -> None:
        verdict = result.verdict
        if not (verdict and result.fails):
            if result.status != "healthy":
                return note_on(test, NOT_CHECKED, result.error or "")
            return note_on(test, WARNING, str(verdict)) if verdict else note_on(test, HEALTHY)
        if test.passed and not any(_is_a_fault(each) for each in result.findings if each.stage != EAGER):
            return note_on(test, WARNING, str(verdict))
        repro = os.path.relpath(result.repro, self._cwd) if result.repro else "with no repro"
        note_on(test, WARNING if verdict.is_warning else DIVERGES, f"{verdict.label}, {repro}")
        if hasattr(test.longrepr, "addsection"):
            test.longrepr.addsection("reprokit", str(result))  # type: ignore[union-attr]
        else:
            test.longrepr = f"{test.longrepr or redact(f'reprokit: {verdict}')}\n\n{result}"
        test.outcome = "failed"

"""What was and was not checked, from the reports of whichever processes ran the tests."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pytest

from reprokit.render.text import one_line

HEALTHY, DIVERGES, WARNING, NOT_CHECKED = "healthy", "diverges", "warning", "not checked"


def note_on(report: pytest.TestReport, status: str, text: str = "") -> None:
    """xdist passes a report's attributes on."""
    vars(report).setdefault("reprokit", []).append((status, text))


class Summary:
    def __init__(self) -> None:
        self._lines: dict[str, set[str]] = defaultdict(set)  # the phases of a test may say the same

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for status, text in getattr(report, "reprokit", ()):
            self._lines[status].add(f"{report.nodeid}: {one_line(text, 600)}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("reprokit")
        for status in (DIVERGES, WARNING, NOT_CHECKED):
            for line in sorted(self._lines[status]):
                terminalreporter.line(f"{status}: {line}")
        counts = [f"{status}: {len(self._lines[status])}" for status in (HEALTHY, DIVERGES, WARNING, NOT_CHECKED)]
        has_calls = any(self._lines.values())
        terminalreporter.line(", ".join(counts) if has_calls else "no test made a compiled call in pytest's process")

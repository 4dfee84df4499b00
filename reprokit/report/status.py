"""The table of sites and checks, and the one function that makes a status of it. Scripts depend on the exit codes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from reprokit.model.reasons import Check, Reason

NO_DIVERGENCE, DIVERGES, NOTHING_TO_MINIFY, CANNOT_TEST, INTERRUPTED = 0, 1, 3, 125, 130
EXIT_CODES = {"healthy": NO_DIVERGENCE, "diverges": DIVERGES, "cannot_test": CANNOT_TEST, "interrupted": INTERRUPTED}

PASSED, FAILED, NOT_RUN = "passed", "failed", "not_run"


@dataclass(frozen=True)
class Entry:
    check: Check
    result: str = NOT_RUN
    calls: int = 0  # on which it passed
    reason: Reason | None = Reason.NOT_REACHED
    message: str | None = None

    @property
    def stands_in_the_way(self) -> bool:
        return self.result == NOT_RUN and not (self.reason and self.reason.is_planned)


@dataclass(frozen=True)
class Site:
    """A place where compiled code is called. What concerns the whole run has a site without a line."""

    file: str
    line: int | None
    entry: str
    calls: int
    checks: tuple[Entry, ...]

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "checks": [vars(entry) for entry in self.checks]}


def status_of(sites: Iterable[Site], error: str | None = None, interrupted: bool = False) -> str:
    """Healthy takes a check that passed, and a planned reason for each that did not run.

    `error` is why the command itself has failed, such as a verdict other than the expected one.
    """
    entries = [entry for site in sites for entry in site.checks]
    if interrupted or error:
        return "interrupted" if interrupted else "cannot_test"
    if any(entry.result == FAILED for entry in entries):
        return "diverges"
    is_earned = any(entry.result == PASSED for entry in entries) and not any(e.stands_in_the_way for e in entries)
    return "healthy" if is_earned else "cannot_test"

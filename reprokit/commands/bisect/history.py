"""The bisection that commits and versions share: it verifies both ends, pins the failure and tests no point twice."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from reprokit.commands.bisect.result import BisectReport, Tested
from reprokit.commands.bisect.search import Mark, search
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import Across, Divergence, same_failure
from reprokit.report.progress import Progress

# Gives a point's failures, the one that counts first. It gets the pinned one once there is one, and raises CannotTest.
Observe = Callable[[str, Divergence | None], list[Divergence]]


@contextlib.contextmanager
def reporting(report: BisectReport) -> Iterator[None]:
    """Record the time taken, and an error or an interruption, in the report. What was tested before stays in it."""
    start = time.monotonic()
    try:
        yield
    except KeyboardInterrupt:
        report.interrupted, report.error = True, "interrupted"
    except CannotTest as error:
        report.error = str(error)
    finally:
        report.seconds = time.monotonic() - start


class History:
    def __init__(self, observe: Observe, match: str | None, report: BisectReport, progress: Progress) -> None:
        self.observe, self.match, self.report, self.progress = observe, match, report, progress
        self.results: dict[str, Tested] = {}
        self._left = ""

    def mark(self, point: str) -> Mark:
        if point not in self.results:
            self.progress.step(f"testing {point} {self.report.titles.get(point, '')}".strip() + self._left)
            self.results[point] = tested = self._test(point)
            self.report.tested.append(tested)
            self.progress.step(f"{point} is {tested.mark.value} {tested.detail}".strip())
        return self.results[point].mark

    def _test(self, point: str) -> Tested:
        pinned = self.report.failure
        try:
            found = self.observe(point, pinned)
        except CannotTest as error:
            return Tested(point, Mark.SKIP, str(error))
        same = [
            d for d in found if d.matches(self.match) and (pinned is None or same_failure(d, pinned, Across.COMPILERS))
        ]
        if same:
            self.report.failure = pinned or same[0]
            return Tested(point, Mark.BAD, "" if pinned else same[0].label)
        if found:
            return Tested(point, Mark.SKIP, f"it fails in another way: {found[0].label}: {found[0].message}")
        return Tested(point, Mark.GOOD)

    def ends_differ(self, bad: str, good: str, hint: str = "") -> bool:
        """Return whether the bad end fails and the good end does not. Raise CannotTest if either cannot be tested."""
        for point, name, wanted in ((bad, "bad", Mark.BAD), (good, "good", Mark.GOOD)):
            if self.mark(point) is Mark.SKIP:
                raise CannotTest(f"the {name} end, {point}, cannot be tested: {self.results[point].detail}")
            if self.mark(point) is not wanted:
                does = "does not fail" if wanted is Mark.BAD else f"fails too. {hint}".rstrip(". ")
                self.report.same_ends = f"the {name} end {does}."
                return False
        return True

    def find(self, parents: Mapping[str, Sequence[str]], fix: bool) -> None:
        """Report the first point that fails or, with `fix`, the first that no longer does."""
        reversed_marks = {Mark.GOOD: Mark.BAD, Mark.BAD: Mark.GOOD} if fix else {}

        def note(left: int) -> None:
            self._left = f" ({left} left, about {math.ceil(math.log2(left))} more tests)"

        suspects = search(parents, lambda point: reversed_marks.get(self.mark(point), self.mark(point)), note)
        self.report.culprit = suspects.culprit
        self.report.range = [] if suspects.culprit else list(suspects.points)

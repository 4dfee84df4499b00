"""The search for the first bad point of a history, which may have merges and points that cannot be tested."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Generic, TypeVar

Point = TypeVar("Point", bound=Hashable)


class Mark(Enum):
    GOOD = "good"
    BAD = "bad"
    SKIP = "skip"


@dataclass(frozen=True)
class Suspects(Generic[Point]):
    """The points that may be the first bad one, oldest first. The last is bad, and all others could not be tested."""

    points: tuple[Point, ...]

    @property
    def culprit(self) -> Point | None:
        return self.points[0] if len(self.points) == 1 else None


def in_a_row(points: Sequence[Point]) -> dict[Point, Sequence[Point]]:
    return {point: points[max(index - 1, 0) : index] for index, point in enumerate(points)}


def search(
    parents: Mapping[Point, Sequence[Point]],
    test: Callable[[Point], Mark],
    on_step: Callable[[int], None] = lambda left: None,
) -> Suspects[Point]:
    """Bisect a history for its first bad point.

    `parents` lists parents before their children. Its last point is bad, and whatever it leaves out is good.
    """
    points = list(parents)
    position = {point: index for index, point in enumerate(points)}
    reach: list[int] = []  # each point with its ancestors, a bit for each
    for index, point in enumerate(points):
        reach.append(1 << index)
        for parent in (parent for parent in parents[point] if parent in position):
            reach[index] |= reach[position[parent]]
    left, bad, skipped = reach[-1], len(points) - 1, set[int]()
    while True:
        ranks = {index: (reach[index] & left).bit_count() for index in range(bad + 1) if left >> index & 1}
        untested = [index for index in ranks if index != bad and index not in skipped]
        if not untested:
            return Suspects(tuple(points[index] for index in ranks))
        on_step(len(ranks))
        index = _next_to_test(untested, ranks, skipped)
        mark = test(points[index])
        if mark is Mark.BAD:
            left, bad = left & reach[index], index
        elif mark is Mark.GOOD:
            left &= ~reach[index]
        else:
            skipped.add(index)


def _next_to_test(untested: list[int], ranks: dict[int, int], skipped: set[int]) -> int:
    """Return the middle of the widest range without skips, since an untestable point's neighbours often are too."""
    known = sorted({0, len(ranks), *(ranks[index] for index in skipped if index in ranks)})
    low, high = max(pairwise(known), key=lambda stretch: stretch[1] - stretch[0])
    return min(untested, key=lambda index: abs(2 * ranks[index] - low - high))

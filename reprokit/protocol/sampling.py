"""Which calls of a long run are recorded."""

from __future__ import annotations

FIRST_CALLS = 3  # are recorded whatever they cost
_DENSE_BUDGET = 512  # up to this total cost, so is every further call
_BUDGET_PER_STRETCH = 256  # what is then spent each time that the run grows by a factor of e
_CLOSEST_GAP, _WIDEST_GAP = 1 / 32, 1 / 3  # of the run so far: its last quarter always has a sampled call


def cost_of_graph(ops: int, input_bytes: int) -> float:
    """Estimate what recording and replaying a call costs, in units of the cheapest one."""
    return 1 + ops / 4 + input_bytes / 2**18


def cost_of_snapshot(input_bytes: int) -> float:
    return 32 + input_bytes / 2**16


class Sampler:
    """Takes every call at first, and then calls ever further apart. It depends on counts alone, never on time."""

    def __init__(self, first_calls_only: bool = False) -> None:
        self.seen, self._first_calls_only = 0, first_calls_only
        self._next = 0

    def wants_next(self) -> bool:
        self.seen += 1
        return self.seen > self._next and not (self._first_calls_only and self.seen > FIRST_CALLS)

    def recorded(self, cost: float) -> None:
        if self.seen < FIRST_CALLS or self.seen * cost < _DENSE_BUDGET:
            self._next = self.seen
        else:
            self._next = self.seen + int(self.seen * min(max(cost / _BUDGET_PER_STRETCH, _CLOSEST_GAP), _WIDEST_GAP))

    def take_next(self) -> None:
        self._next = min(self._next, self.seen)


class Backoff:
    """Allows the first few of a kind of event, and then the 8th, the 16th and so on."""

    def __init__(self) -> None:
        self._count = 0

    def allows(self) -> bool:
        self._count += 1
        return self._count <= 4 or self._count.bit_count() == 1

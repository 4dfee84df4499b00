"""An adaptive search for runs of consecutive items that can be removed together.

This is Shrink Ray's `find_large_integer` for passes that only propose. A success doubles the next chunk and a
failure starts a bisection, so removing a run of k items takes O(log k) queries. A generator never sees an answer:
each chunk that it yields assumes that those before it were rejected, and the accepted one tells the restarted pass
where to go on. The order of the chunks therefore does not depend on how many of them are tested at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """The items at `[start:stop]` of the list that the search named `search` works on."""

    search: str
    start: int
    stop: int
    limit: int | None = None  # removing `[start:limit]` was rejected

    @property
    def length(self) -> int:
        return self.stop - self.start

    def of(self, items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[self.start : self.stop])

    def removed_from(self, items: Sequence[T]) -> tuple[T, ...]:
        return (*items[: self.start], *items[self.stop :])


def chunks(search: str, count: int, accepted: Mapping[str, Chunk], longest: int, shortest: int = 1) -> Iterator[Chunk]:
    """Yield chunks of `count` items to remove, in the order in which to try them.

    `accepted` has the latest success of each search. Its position may be out of date, which costs only queries:
    every item is in one of the `shortest` chunks at the end.
    """
    last, position = accepted.get(search), 0

    def bisect(start: int, length: int, limit: int | None = None) -> Iterator[Chunk]:
        length = min(length, longest, count - start)
        while length >= shortest:
            yield Chunk(search, start, start + length, limit)
            limit, length = start + length, length // 2

    if last and last.start < count:
        if last.limit is None:
            yield from bisect(last.start, 2 * last.length)
        else:  # one of the items up to the limit must stay, so bisect what is left of them
            left = last.limit - last.stop
            yield from bisect(last.start, left // 2, last.start + left)
        position = last.start + shortest  # past the item that must stay
    yield from bisect(position, longest)
    for start in (*range(position, count, shortest), *range(0, min(position, count), shortest)):
        yield Chunk(search, start, min(start + shortest, count))

"""The types that the passes, the reducer and the oracle share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from reprokit.minify.chunks import Chunk
from reprokit.model.case import Case
from reprokit.model.cut import Recorder
from reprokit.model.outcome import Divergence
from reprokit.protocol.store import Store


class Answer(Enum):
    FAILS = "fails"  # with the pinned failure
    PASSES = "passes"
    OTHER = "other"  # it fails in another way
    INVALID = "invalid"  # eager does not run it as before


@dataclass(frozen=True)
class Trial:
    answer: Answer
    divergence: Divergence | None = None
    queries: int = 0  # how often the pinned stage ran
    hung: bool = False  # it took the whole timeout, to no purpose


@dataclass(frozen=True)
class Edit:
    """A proposed change to a case. It is built only when its turn comes, since building may need a worker."""

    key: Hashable  # an edit whose key was rejected waits for the next sweep
    build: Callable[[], Case | None]
    topic: str | None = None  # what does not matter, if the edited case still fails
    needs: str | None = None  # what the failure needs, if the edited case passes
    keeps: frozenset[str] | None = None  # the nodes that stay: if they pass, so will any part of them
    bridged: bool = False  # what stays is still connected, which can fail where the cut version passes
    reseed: bool = False  # it must fail under another seed too, or luck would pass for irrelevance
    chunk: Chunk | None = None  # where its search goes on, if the edit is accepted


class Probes(Recorder, Protocol):
    """The eager runs by which passes may inspect a case."""

    store: Store

    def failing_line(self, case: Case) -> int | None:
        """Return the line at which eager fails, or None if it does not."""

    def in_float32(self, case: Case) -> Case: ...

    def launches_are_valid(self, case: Case, reach: int) -> bool: ...

    def behaves_as_before(self, case: Case) -> bool: ...


@dataclass
class Context:
    probes: Probes
    failure: Divergence | None = None  # as the best case shows it
    device_pinned: bool = False
    blamed: frozenset[str] = frozenset()  # the nodes that an exact comparison points at
    sweep: int = 0
    rejected: dict[Hashable, Answer] = field(default_factory=dict)
    accepted: dict[str, Chunk] = field(default_factory=dict)  # each search's latest success in this sweep


Pass = Callable[[Case, Context], Iterator[Edit]]


def ready(case: Case | None) -> Callable[[], Case | None]:
    return lambda: case

"""A step of the compiler that an exact comparison points at."""

from __future__ import annotations

from dataclasses import dataclass

from reprokit.worker.numerics.exact.frozen import Node, Op


@dataclass(frozen=True)
class Suspect:
    level: str
    name: str
    ops: list[Op]
    neighbours: list[Op]  # a node that a pass has made may not know its line, but these do
    error: float
    phase: str
    is_clear: bool = False
    result: Node = None  # of a kernel: the value that it gets wrong
    place: str = ""  # of a pattern: where it is written

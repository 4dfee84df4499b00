"""The step of the compiler that changed a result, and how much of a compilation was looked into."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from reprokit.model.reasons import Omission

PASS, DECOMPOSITION, LOWERING, KERNEL = "pass", "decomposition", "lowering", "kernel"
CACHE, GUARD = "cache", "guard"  # these run code that was right for something else
AOT_AUTOGRAD = "AOTAutograd"
NO_MEMORY = "some of its values do not fit in memory"


@dataclass(frozen=True)
class Blame:
    level: str
    name: str
    ops: tuple[str, ...]
    lines: tuple[int, ...] = ()  # the statements of `forward` that these ops come from
    error: float = 0.0  # relative, in norm
    is_clear: bool = False  # no rounding explains it
    phase: str = "forward"
    call: int = 0
    diff: str = ""  # of a cache: between its code and that of a cold compilation
    place: str = ""  # of a pattern: its file and line

    def __str__(self) -> str:
        if self.level == GUARD:
            return f"a missing guard on {self.name}"
        if self.place:
            return f"the pattern {self.name}, at {self.place}"
        return f"the {self.level} {self.name}" + (f" ({', '.join(self.ops)})" if self.ops else "")

    @property
    def precedes_inductor(self) -> bool:
        return self.level == DECOMPOSITION or self.name == AOT_AUTOGRAD

    @property
    def is_in_a_kernel(self) -> bool:
        return self.level in (LOWERING, KERNEL)

    def as_json(self) -> dict[str, object]:
        stated = {name: text for name, text in (("diff", self.diff), ("place", self.place)) if text}
        return {"level": self.level, "name": self.name, "ops": list(self.ops), **stated}


@dataclass(frozen=True)
class Inspection:
    """What the exact comparisons covered, and the steps that they suspect. A suspect is not yet a finding."""

    graphs: int = 0  # compared in float64, before and after compilation
    buffers: int = 0  # written by a kernel, and compared with its ops
    suspects: tuple[Blame, ...] = ()
    graphs_left_out: tuple[tuple[str, int], ...] = ()  # each reason, with its count
    buffers_left_out: tuple[tuple[str, int], ...] = ()
    faults: tuple[Omission, ...] = ()  # of the comparisons themselves
    parts: tuple[tuple[int, tuple[int, ...]], ...] = ()  # to compare in place of a large graph: a call, and statements

    @staticmethod
    def total(parts: Iterable[Inspection]) -> Inspection:
        parts = list(parts)
        return Inspection(
            sum(part.graphs for part in parts),
            sum(part.buffers for part in parts),
            tuple(suspect for part in parts for suspect in part.suspects),
            _summed(part.graphs_left_out for part in parts),
            _summed(part.buffers_left_out for part in parts),
            tuple(dict.fromkeys(fault for part in parts for fault in part.faults)),
            tuple(each for part in parts for each in part.parts),
        )

    @property
    def lacked_memory(self) -> bool:
        return NO_MEMORY in dict(self.graphs_left_out + self.buffers_left_out)

    def as_json(self) -> dict[str, object]:
        def counted(compared: int, left_out: tuple[tuple[str, int], ...]) -> dict[str, object]:
            return {"compared": compared, "not_compared": [{"reason": why, "count": n} for why, n in left_out]}

        return {
            "graphs_in_float64": counted(self.graphs, self.graphs_left_out),
            "kernel_buffers": counted(self.buffers, self.buffers_left_out),
        }


def _summed(tallies: Iterable[tuple[tuple[str, int], ...]]) -> tuple[tuple[str, int], ...]:
    return tuple(sum((Counter(dict(tally)) for tally in tallies), Counter[str]()).most_common())

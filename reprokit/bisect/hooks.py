"""In a worker: tell which steps the compiler takes, and leave some of them out."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from reprokit.execution import channel


@dataclass(frozen=True)
class Step:
    subsystem: str
    item: str
    inside: str | None = None  # for a pattern, the pass that applies it

    def __str__(self) -> str:
        return f"{self.subsystem}: {self.item}"


@contextlib.contextmanager
def without(disabled: frozenset[Step]) -> Iterator[None]:
    from reprokit import compat

    seen: set[Step] = set()
    running = Step("post_grad_passes", "")

    def is_disabled(step: Step) -> bool:
        if step not in seen:
            seen.add(step)
            channel.emit(step)
        return step in disabled

    def on_step(subsystem: str, item: str) -> bool:
        nonlocal running
        operator = re.search(r"op='(.*)', overload='(.*)'", item)
        step = Step(subsystem, ".".join(operator.groups()) if operator else item)
        if subsystem == "lowerings":  # it is told the node's name
            step = Step(subsystem, re.sub(r"(_(default|tensor|scalar))?(_\d+)*$", "", item))
        running = step if subsystem.endswith("_passes") else running
        return is_disabled(step)

    with compat.compiler_steps(on_step, lambda name: is_disabled(Step(running.subsystem, name, running.item))):
        yield

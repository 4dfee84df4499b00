"""Change the compiler for one run: leave some of its steps out, or swap a part of AOTAutograd."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager

from reprokit import compat
from reprokit.protocol.jobs import AotChange, ChangeAotAutograd, CompilerStep, SkipSteps
from reprokit.worker import channel


@ChangeAotAutograd.handler
def change_aot_autograd(job: ChangeAotAutograd) -> AbstractContextManager[None]:
    return compat.aot.changed_aot_autograd(
        job.change is AotChange.UNCOMPILED_BACKWARD, lambda: channel.emit(job.change)
    )


@SkipSteps.handler
@contextlib.contextmanager
def skip_steps(job: SkipSteps) -> Iterator[None]:
    seen: set[CompilerStep] = set()
    running = CompilerStep("post_grad_passes", "")

    def is_disabled(step: CompilerStep) -> bool:
        if step not in seen:
            seen.add(step)
            channel.emit(step)
        return step in job.steps

    def on_step(subsystem: str, item: str) -> bool:
        nonlocal running
        operator = re.search(r"op='(.*)', overload='(.*)'", item)
        step = CompilerStep(subsystem, ".".join(operator.groups()) if operator else item)
        if subsystem == "lowerings":  # it is told the node's name
            step = CompilerStep(subsystem, re.sub(r"(_(default|tensor|scalar))?(_\d+)*$", "", item))
        running = step if subsystem.endswith("_passes") else running
        return is_disabled(step)

    with compat.inductor.compiler_steps(
        on_step, lambda name: is_disabled(CompilerStep(running.subsystem, name, running.item))
    ):
        yield

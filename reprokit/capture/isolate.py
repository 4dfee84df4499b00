"""Make a case of the one op at which real and fake tensors differ."""

from __future__ import annotations

from typing import Any

from reprokit.capture.tape import Tape
from reprokit.fake_check import check_every_op
from reprokit.model.case import Case
from reprokit.model.outcome import Divergence
from reprokit.protocol.jobs import IsolateFake
from reprokit.worker.program import Program


@IsolateFake.handler
def isolate(job: IsolateFake) -> Case | None:
    cases: list[Case] = []

    def record(divergence: Divergence, func: Any, args: Any, kwargs: Any) -> None:
        if divergence.signature == job.signature:
            tape = Tape(job.run.store)
            tape.add(func, args, kwargs)
            cases.append(tape.case())

    check_every_op(Program(job.run), job.run, record)
    return cases[0] if cases else None

"""The fake stage's jobs."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from reprokit import compat
from reprokit.case import Case
from reprokit.execution.jobs import IsolateJob, StageJob
from reprokit.fake.checker import Checker, OnMismatch
from reprokit.fake.mismatches import Side, mismatches
from reprokit.fake.operator import Rules
from reprokit.load.tape import Tape
from reprokit.outcome import FAKE, Divergence, FakeRun, Outcome, Probe
from reprokit.runtime import exceptions
from reprokit.runtime.program import Program, RunFailed
from reprokit.stages import retire_if_spoilt

_UNDECLARED = "is not defined as mutable but was mutated"


def run_fake(job: StageJob) -> Outcome:
    program, start, modes = Program(job.runnable, job.store), time.monotonic(), compat.mode_state()
    checker = _check_every_op(program, job)
    found = tuple(_as_the_repro_sees_it(program, divergence) for divergence in checker.found.values())
    if job.runnable.outside_fake_mode and not job.eager.divergence:
        found += _outside_the_mode(program, found)
    retire_if_spoilt(job, modes)
    return Outcome.diverged(*found, seconds=time.monotonic() - start) if found else checker.outcome()


def isolate(job: IsolateJob) -> Case | None:
    """The one op with this signature, and its recorded arguments, as a case."""
    cases: list[Case] = []

    def record(divergence: Divergence, func: Any, args: Any, kwargs: Any) -> None:
        if divergence.signature == job.signature:
            tape = Tape(job.run.store)
            tape.add(func, args, kwargs)
            cases.append(tape.case())

    _check_every_op(Program(job.run.runnable, job.run.store), job.run, record)
    return cases[0] if cases else None


def fails_on_fakes(job: StageJob) -> bool:
    """Whether the program raises whatever its values are."""
    return _error_on_fakes(Program(job.runnable, job.store), ()) is not None


def propagate(job: StageJob) -> Outcome:
    """Without real tensors, for a device that is not there."""
    program = Program(job.runnable, job.store)
    try:
        with compat.fake_mode(shape_env=True), mock.patch.object(torch.cuda, "synchronize"):
            program.run(program.model(), 0)
    except compat.DATA_DEPENDENT:
        return Outcome(FAKE, "unsupported", message="an op depends on data, so propagation stopped there")
    except Exception as error:
        return Outcome.diverged(program.describe(RunFailed(error, "forward"), FAKE, 0))
    return Outcome(FAKE, "ok", message="propagated only: there is no CUDA device, so nothing real was compared")


def _check_every_op(program: Program, job: StageJob, on_mismatch: OnMismatch | None = None) -> Checker:
    rules = Rules(job.runnable.dynamic, job.fallback_kernels)
    checker, model = Checker(rules, program.running_statement, on_mismatch), program.model()

    def checked(*args: Any) -> Any:
        with checker.forward():
            return model(*args)

    for call in range(program.runnable.calls):
        checker.call = call
        with contextlib.suppress(RunFailed), torch.autograd.set_multithreading_enabled(False):
            program.observe(checked, call, backward_mode=checker.backward())
    return checker


def _whole(program: Program, call: int, how: tuple[FakeRun, ...] | None) -> Side:
    """The program as a repro runs it: on fake tensors, or with `how` None on real ones."""
    seen: list[Side] = []

    def run(*args: Any) -> Any:
        mode: Any = contextlib.nullcontext()
        if how == (FakeRun.SCHEMA,):
            mode = compat.schema_check()
        elif how is not None:
            has_symbols = FakeRun.SYMBOLIC in how or FakeRun.UNBACKED in how
            mode = compat.fake_mode(fallback=FakeRun.NO_FALLBACK not in how, shape_env=has_symbols)
            args = compat.to_fakes(mode, args, FakeRun.SYMBOLIC in how)
        with contextlib.nullcontext() if how and FakeRun.OUTSIDE in how else mode:
            seen.append(Side(list(args), program.model()(*args)))
        return [None] * len(seen[0].outputs) if isinstance(seen[0].outputs, tuple) else ()

    program.run(run, call)
    return seen[0]


def _error_on_fakes(program: Program, how: tuple[FakeRun, ...]) -> Exception | None:
    try:
        _whole(program, 0, how)
    except (*compat.DATA_DEPENDENT, compat.NO_FAKE_KERNEL):
        return None
    except Exception as error:
        return error
    return None


def _outside_the_mode(program: Program, known: tuple[Divergence, ...]) -> tuple[Divergence, ...]:
    error = _error_on_fakes(program, (FakeRun.OUTSIDE,))
    found = error and program.describe(RunFailed(error, "forward"), FAKE, 0)
    if not found or any(found.message in other.message for other in known):
        return ()
    message = f"only on fake tensors whose mode is not entered: {found.message}"
    return (replace(found, message=message, fake_run=(FakeRun.OUTSIDE,)),)


def _as_the_repro_sees_it(program: Program, divergence: Divergence) -> Divergence:
    """A repro runs the whole program on fake tensors. Give it a way to see this mismatch, if there is one."""
    unseen, how = replace(divergence, marker=""), divergence.fake_run
    if divergence.phase != "forward":
        return unseen
    if FakeRun.GUARDS in how:  # other ops have guards of their own
        return replace(unseen, probe=Probe("outputs")) if program.runnable.ops == 1 else unseen
    if FakeRun.SCHEMA in how:
        divergence = replace(divergence, marker=_UNDECLARED)
    try:
        fake = _whole(program, divergence.call, how)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if divergence.kind == "error" and divergence.exception == type(exceptions.root_cause(error)).__name__:
            return divergence if divergence.marker in text else unseen
        return divergence if divergence.kind == "mutation" and _UNDECLARED in text else unseen
    if divergence.kind not in ("metadata", "aliasing"):
        return divergence if divergence.kind == "missing_error" else unseen
    with contextlib.suppress(Exception):
        for seen in mismatches(_whole(program, divergence.call, None), fake):
            if divergence.gist == f"{divergence.op} {seen.field}":
                return replace(unseen, probe=Probe(seen.expression))
    return unseen

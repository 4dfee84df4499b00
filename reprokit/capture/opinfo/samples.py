"""Run a sweep's samples in a worker: check fake tensors at once, and make cases for the compiling stages."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.global_state import GlobalState
from reprokit.capture.opinfo.layouts import variants
from reprokit.capture.opinfo.operators import Operator, Sample, operators
from reprokit.capture.patches import Patches
from reprokit.capture.site import CompileSite, import_modules
from reprokit.capture.source.project import Project
from reprokit.capture.tape import Tape, Taping
from reprokit.fake_check import Checker, Rules
from reprokit.model.case import Case
from reprokit.model.errors import CannotTest, Unsupported
from reprokit.model.outcome import FAKE, Divergence, is_compiling
from reprokit.protocol.jobs import Running
from reprokit.protocol.sweep_jobs import ContextLost, ListUnits, Sampled, Started, SweepOperator, SweepSetup, Unit
from reprokit.recorder.values.snapshot import unsupported_kind
from reprokit.worker import channel


@cache
def _beginnings() -> tuple[Project, GlobalState, Patches]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return (project := Project()), GlobalState(), Patches(project)


def _operators(setup: SweepSetup) -> dict[str, Operator]:
    _beginnings()
    import_modules(setup.capture.options.imports, setup.capture.cwd)
    _beginnings()[2].look()
    return operators(setup.ops, setup.capture.cwd, bool(setup.dtypes))


@ListUnits.handler
def list_units(job: ListUnits) -> tuple[list[Unit], str]:
    setup = job.setup
    device, dtypes = setup.device, {name: getattr(torch, name, None) for name in setup.dtypes or ("float32",)}
    for name in (name for name, dtype in dtypes.items() if not isinstance(dtype, torch.dtype)):
        raise CannotTest(f"--dtype {name}: torch has no such dtype. Use a name like float32 or bfloat16.")
    found = _operators(setup).items()
    units = [Unit(name, kind) for name, op in found for kind, dtype in dtypes.items() if op.takes(device, dtype)]
    return units, CompileSite(setup.capture, *_beginnings(), "inductor", {}).stage


@SweepOperator.handler
def sweep_operator(job: SweepOperator) -> None:
    setup, options = job.setup, job.setup.capture.options
    site = CompileSite(setup.capture, *_beginnings(), "inductor", {})
    stages = options.selected(site.stage)
    operator, checker = (
        _operators(setup)[job.unit.operator],
        Checker(Rules(bool(options.dynamic), options.fallback_kernels)),
    )
    tried = enumerate(_variants(operator, job))
    for number, (layout, sample) in itertools.islice(tried, job.start, None):
        channel.emit(Started(number, layout))
        channel.emit(Running(number, "forward"))
        channel.emit(_try(operator, sample, checker if FAKE in stages else None, site, any(map(is_compiling, stages))))
        channel.emit(Running(number, None))
        if setup.device != "cpu" and _context_is_lost():
            channel.retire()
            raise ContextLost


def _variants(operator: Operator, job: SweepOperator) -> Iterator[tuple[str, Sample]]:
    setup, options = job.setup, job.setup.capture.options
    torch.manual_seed(options.seed)
    samples = operator.samples(setup.device, getattr(torch, job.unit.dtype), bool(options.backward))
    # All first, so that the random numbers which an op draws do not change them.
    return (variant for sample in list(itertools.islice(samples, setup.max_samples)) for variant in variants(sample))


def _try(operator: Operator, sample: Sample, checker: Checker | None, site: CompileSite, compiles: bool) -> Sampled:
    leaves = compat.tree_leaves(sample)
    if kind := next((kind for leaf in leaves if torch.is_tensor(leaf) and (kind := unsupported_kind(leaf))), None):
        return Sampled(skipped=f"{kind} is not supported")
    try:
        case = _case_of(operator, sample, site) if compiles else None
    except Exception as error:
        return Sampled(skipped=str(error) if isinstance(error, Unsupported) else "eager refuses it")
    if checker is None:
        return Sampled(case=case)
    found: list[tuple[Divergence, Case | None]] = []

    def keep(divergence: Divergence, func: Any, args: Any, kwargs: Any) -> None:
        found.append((divergence, _one_op(site, func, args, kwargs)))

    checker.on_mismatch, known, ops = keep, dict(checker.found), checker.ops
    try:
        with torch.autograd.set_multithreading_enabled(False):
            with checker.forward():
                result = operator.function(*sample[0], **sample[1])
            problem = _backward_problem(result, checker)
    except Exception:  # such a layout may be invalid, and a fake need not say so
        checker.found = known
        return Sampled(skipped="eager refuses it")
    if checker.ops == ops:
        return Sampled(skipped="it calls no operator")
    return Sampled(tuple(found), None if problem else case, problem, (*checker.unsupported, *checker.remarks))


def _backward_problem(result: Any, checker: Checker) -> str | None:
    live = [out for out in compat.tree_leaves(result) if torch.is_tensor(out) and out.requires_grad]
    try:
        gradients = [torch.rand_like(out, memory_format=torch.contiguous_format) for out in live]
        with checker.backward():
            torch.autograd.backward(live, gradients)
    except RuntimeError:
        return "its backward pass raises in eager"
    return None


def _case_of(operator: Operator, sample: Sample, site: CompileSite) -> Case:
    tape = Tape(site.setup.store)
    _, (args, kwargs) = next(variants(sample))
    with Taping(tape, lambda count: None) as taping:
        result = operator.function(*args, **kwargs)
    taped = tape.case(result, finished=True)
    if taping.problem or not taped.graph.nodes:
        raise taping.problem or Unsupported("it calls no operator")
    has_gradients = any(torch.is_tensor(out) and out.requires_grad for out in compat.tree_leaves(result))
    return _with_settings(taped, site).with_settings(backward=has_gradients)


def _one_op(site: CompileSite, func: Any, args: Any, kwargs: Any) -> Case | None:
    tape = Tape(site.setup.store)
    with contextlib.suppress(Unsupported), compat.modes.unobserved(), torch.enable_grad():
        tape.add(func, args, kwargs)
        return _with_settings(tape.case(), site)
    return None


def _with_settings(taped: Case, site: CompileSite) -> Case:
    return site.case(taped.graph, list(taped.calls), site.definitions(), site.dynamic)


def _context_is_lost() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False

"""--against: run a case on the other side, and compare what it gave there with eager here."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.margins import Margin
from reprokit.model.observation import Observation, same_state
from reprokit.model.outcome import EAGER, MEAN_MAGNITUDE, Divergence, Kind, Outcome, Probe
from reprokit.model.rounding import nearer_of
from reprokit.protocol.jobs import CompareWithReference, MakeReference, Reference, Running
from reprokit.protocol.store import Store, key_of
from reprokit.recorder.results import ResultWatch
from reprokit.recorder.values import exceptions
from reprokit.recorder.values.observe import tensors_in
from reprokit.recorder.values.snapshot import checksum, freeze, unsupported_kind
from reprokit.render.expressions import Expressions
from reprokit.worker import channel
from reprokit.worker.numerics.chunks import same
from reprokit.worker.numerics.compare import Comparison
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.recorded import thawed
from reprokit.worker.numerics.reruns import measure_noise
from reprokit.worker.numerics.rounding import Tolerance
from reprokit.worker.program import Program, RunFailed

_MOST_ELEMENTS = 8  # that a repro holds
_GIST = "other side"


def _observed(program: Program, function: Any, call: int) -> tuple[Observation, str, set[str]]:
    """Return what a call does, a digest of its arguments, and those that it writes."""
    before: list[tuple[str, ResultWatch]] = []

    def watched(args: Any) -> Any:
        plain = (tensor for tensor in tensors_in("", args).values() if not unsupported_kind(tensor))
        sums = b"".join(bytes(checksum(tensor).tolist()) for tensor in plain)
        before.append((key_of(sums), ResultWatch(list(args), ())))
        return args

    try:
        seen = program.observe(function, call, lambda phase: channel.emit(Running(call, phase)), watched)
    except RunFailed as failure:
        raise Unsupported(exceptions.as_reason(failure.error)) from None
    return seen, before[0][0], before[0][1].written()


@MakeReference.handler
def make_reference(request: MakeReference) -> list[Reference]:
    job = request.run
    program = Program(job)
    compat.config.reset_compiler()
    function = program.model() if job.stage == EAGER else eval(job.compile_call, program.namespace)
    with compat.randomness.as_in_eager() if job.eager.uses_rng else contextlib.nullcontext():
        calls = (_observed(program, function, call) for call in range(job.runnable.calls))
        return [Reference(_frozen(seen, written, request.into), digest) for seen, digest, written in calls]


def _frozen(seen: Observation, written: set[str], store: Store) -> Observation:
    """Keep the values, shapes and dtypes. Strides and aliases may differ between releases and devices."""

    def kept(tensors: dict[str, Any]) -> dict[str, Any]:
        return {path: freeze(tensor, store) for path, tensor in tensors.items() if tensor is not None}

    return Observation(
        form={fact: value for fact, value in seen.form.items() if ".device" not in fact},
        scalars=seen.scalars,
        outputs=kept(seen.outputs),
        inputs=kept({path: tensor for path, tensor in seen.inputs.items() if path in written}),
        gradients=kept(seen.gradients),
        rng_after=seen.rng_after,
    )


@CompareWithReference.handler
def compare_with_reference(request: CompareWithReference) -> Outcome:
    program = Program(request.run)
    for call, reference in enumerate(request.references):
        if found := _difference(request, program, call, reference):
            return Outcome.diverged(replace(found, call=call))
    return Outcome(request.run.stage, "ok")


def _difference(request: CompareWithReference, program: Program, call: int, reference: Reference) -> Divergence | None:
    job, (ours, digest, _) = request.run, _observed(program, program.model(), call)
    channel.emit(Running(call, None))
    if digest != reference.inputs:
        raise Unsupported("its random inputs come out otherwise there")
    if ours.uses_rng and not same_state(ours.rng_after, reference.seen.rng_after):
        raise Unsupported("it draws other random numbers there")
    theirs = thawed(reference.seen, ours, request.kept_in)

    def first(in_float64: bool) -> Divergence | None:
        noise = partial(measure_noise, program, call, alone=job.alone, in_float64=in_float64)
        found = Comparison(job.stage, Tolerance(job.rtol, job.atol), noise).divergences(ours, theirs)
        return next(iter(found), None)

    # The float64 run would excuse any error on this side, as long as the other side lacks it.
    if (found := first(in_float64=False)) and 0 < found.severity < Margin.OF_ANOTHER_SIDE:
        found = first(in_float64=True)
    if not (found and found.probe):
        return None
    here, there = request.sides
    if not found.probe.tolerance:
        fact = (theirs.form | theirs.scalars)[expression := found.probe.expression]
        message = found.message.replace("in eager", here).replace("when compiled", there)
        return replace(found, message=message, gist=_GIST, probe=Probe(expression, None, repr(fact)))
    path = found.probe.expression.removesuffix(MEAN_MAGNITUDE)
    pair = ours.tensor(found.kind, path), theirs.tensor(found.kind, path)
    message = found.message.replace("eager gives", f"{here} it is").replace(", compiled", f", {there}")
    message = message.replace("on average", f"on average {there}")
    message += _nearer(request, program, call, found.kind, path, *pair)
    return replace(found, message=message, gist=_GIST, probe=_probe(found.probe, path, *pair), expects_non_finite=False)


def _nearer(
    request: CompareWithReference, program: Program, call: int, kind: Kind, path: str, *pair: torch.Tensor
) -> str:
    estimate = NoiseEstimate(pair[0])
    list(measure_noise(program, call, {(kind, path): estimate}, alone=request.run.alone))
    if estimate.exact is None:
        return ""
    side = nearer_of(estimate.error_of(pair[0]), estimate.error_of(pair[1]), request.sides)
    return f"; it is nearer to float64 {side}" if side else "; neither is nearer to float64"


def _probe(found: Probe, path: str, ours: torch.Tensor, theirs: torch.Tensor) -> Probe:
    """A repro holds the elements that are furthest beyond the tolerance, or the mean where only that shows it."""
    assert found.tolerance
    if found.expression != path:
        mean = float(theirs.double().abs().nan_to_num(0, 0, 0).mean())
        return Probe(f"{found.expression}.item()", found.tolerance, repr(mean))
    (rtol, atol), first, second = found.tolerance, ours.flatten().cpu(), theirs.flatten().cpu()
    wide = torch.complex128 if first.is_complex() else torch.float64
    excess = (first.to(wide) - second.to(wide)).abs() - atol - rtol * second.to(wide).abs()
    excess = excess.nan_to_num(torch.inf, torch.inf, torch.inf).where(~same(first, second), -torch.inf)
    worst = sorted(excess.topk(min(_MOST_ELEMENTS, max(int((excess > 0).sum()), 1))).indices.tolist())
    values = f"torch.tensor({Expressions().value(second[worst].tolist())}, dtype={second.dtype})"
    return Probe(f"{path}.detach().flatten()[{worst}].cpu()", found.tolerance, values)

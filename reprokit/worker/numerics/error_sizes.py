"""Measure how far eager and a stage are apart, and each from float64, for every output and gradient of a case."""

from __future__ import annotations

import contextlib

import torch

from reprokit import compat
from reprokit.model.rounding import Errors
from reprokit.protocol.jobs import MeasureErrors, Running
from reprokit.worker import channel
from reprokit.worker.numerics.chunks import chunks, flat, magnitude, relative_error, same
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.reruns import measure_noise
from reprokit.worker.numerics.rounding import Tolerance, judge, round_up
from reprokit.worker.program import Program, RunFailed

# As in torch.testing.assert_close.
_USUAL_RTOL = {
    torch.float16: 1e-3,
    torch.bfloat16: 1.6e-2,
    torch.float32: 1.3e-6,
    torch.float64: 1e-7,
}
_LARGEST = 1e300  # stands for a misplaced NaN or infinity, which JSON cannot hold
_MARGIN = 2  # for other inputs than these


@MeasureErrors.handler
def measure_errors(request: MeasureErrors) -> dict[str, Errors]:
    job = request.run
    channel.retire()
    program, last = Program(job), job.runnable.calls - 1
    compat.config.reset_compiler()
    compiled = eval(job.compile_call, program.namespace)
    channel.emit(Running(last, "forward"))
    try:
        with compat.randomness.as_in_eager() if request.aligned_rng else contextlib.nullcontext():
            for call in range(last + 1):
                actual = program.observe(compiled, call)
        expected = program.observe(program.model(), last)
    except RunFailed:
        return {}
    channel.emit(Running(last, None))
    keys = ((kind, path) for kind in request.kinds for path in expected.tensors_by_kind()[kind])
    pairs = {key: (expected.tensor(*key), actual.tensor(*key)) for key in keys}
    pairs = {key: (a, b) for key, (a, b) in pairs.items() if a is not None and b is not None and a.shape == b.shape}
    estimates = {key: NoiseEstimate(want) for key, (want, _) in pairs.items()}
    if not request.only_difference:
        list(measure_noise(program, last, estimates))
    return {key[1]: _errors(*pair, estimates[key], Tolerance(job.rtol, job.atol)) for key, pair in pairs.items()}


def _errors(expected: torch.Tensor, actual: torch.Tensor, estimate: NoiseEstimate, given: Tolerance) -> Errors:
    rtol, exact = _USUAL_RTOL.get(expected.dtype, 0.0), estimate.exact
    difference = beyond_rtol = largest = 0.0
    for _, want, got in chunks(flat(expected), flat(actual)):
        apart = (got - want).double().abs().nan_to_num(_LARGEST, _LARGEST).where(~same(want, got), 0)
        size = magnitude(want.double())
        difference, largest = max(difference, float(apart.max())), max(largest, float(size.max()))
        beyond_rtol = max(beyond_rtol, float((apart - rtol * size).max()))
    atol = round_up(_MARGIN * beyond_rtol)
    return Errors(
        difference,
        None if exact is None else relative_error(exact, expected),
        None if exact is None else relative_error(exact, actual),
        (estimate.error_of(expected), estimate.error_of(actual)),
        judge(expected, actual, Tolerance(), estimate) is not None,
        judge(expected, actual, given, estimate) is not None,
        (rtol, atol),
        min(rtol + atol / largest, 1.0) if largest else 1.0,
    )

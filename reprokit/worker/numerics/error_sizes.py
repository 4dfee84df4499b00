"""Measure how far eager and a stage are from float64, for every output and gradient of a case."""

from __future__ import annotations

import contextlib

from reprokit import compat
from reprokit.protocol.jobs import MeasureErrors, Running
from reprokit.worker import channel
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.reruns import measure_noise
from reprokit.worker.numerics.rounding import Tolerance, judge
from reprokit.worker.program import Program, RunFailed


@MeasureErrors.handler
def measure_errors(request: MeasureErrors) -> dict[str, tuple[float, float, bool]]:
    job, verdict = request.run, request.verdict
    channel.retire()
    program, last = Program(job), job.runnable.calls - 1
    compat.config.reset_compiler()
    compiled = eval(job.compile_call, program.namespace)
    channel.emit(Running(last, "forward"))
    try:
        with compat.config.eager_random_numbers() if verdict.aligned_rng else contextlib.nullcontext():
            for call in range(last + 1):
                actual = program.observe(compiled, call).tensors_by_kind()[verdict.kind]
        expected = program.observe(program.model(), last).tensors_by_kind()[verdict.kind]
    except RunFailed:
        return {}
    channel.emit(Running(last, None))
    shapes = {path: got.shape for path, got in actual.items() if got is not None}
    paths = [path for path, want in expected.items() if want is not None and shapes.get(path) == want.shape]
    estimates = {(verdict.kind, path): NoiseEstimate(expected[path]) for path in paths}
    list(measure_noise(program, last, estimates))
    tolerance = Tolerance(job.rtol, job.atol)
    return {
        path: (
            estimate.error_of(expected[path]),
            estimate.error_of(actual[path]),
            judge(expected[path], actual[path], tolerance, estimate) is not None,
        )
        for (_, path), estimate in estimates.items()
    }

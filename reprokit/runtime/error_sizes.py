"""How far eager and a stage are from float64, for every output and gradient of a case."""

from __future__ import annotations

import contextlib

from reprokit import compat
from reprokit.execution import channel
from reprokit.execution.jobs import Running, StageJob
from reprokit.outcome import Divergence
from reprokit.runtime.program import Program, RunFailed
from reprokit.runtime.reruns import measure_noise
from reprokit.runtime.rounding import Tolerance, Yardstick, judge


def measure_errors(request: tuple[StageJob, Divergence]) -> dict[str, tuple[float, float, bool]]:
    job, verdict = request
    channel.retire()
    program, last = Program(job.runnable, job.store), job.runnable.calls - 1
    compat.reset_compiler()
    compiled = eval(job.compile_call, program.namespace)
    channel.emit(Running(last, "forward"))
    try:
        with compat.eager_random_numbers() if verdict.aligned_rng else contextlib.nullcontext():
            for call in range(last + 1):
                actual = program.observe(compiled, call).tensors_by_kind()[verdict.kind]
        expected = program.observe(program.model(), last).tensors_by_kind()[verdict.kind]
    except RunFailed:
        return {}
    channel.emit(Running(last, None))
    shapes = {path: got.shape for path, got in actual.items() if got is not None}
    paths = [path for path, want in expected.items() if want is not None and shapes.get(path) == want.shape]
    yardsticks = {(verdict.kind, path): Yardstick(expected[path]) for path in paths}
    list(measure_noise(program, last, yardsticks))
    tolerance = Tolerance(job.rtol, job.atol)
    return {
        path: (
            yardstick.error_of(expected[path]),
            yardstick.error_of(actual[path]),
            judge(expected[path], actual[path], tolerance, yardstick) is not None,
        )
        for (_, path), yardstick in yardsticks.items()
    }

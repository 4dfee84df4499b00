"""Compare one compiled call as two runs of the whole script saw it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reprokit.core.jobs import CompareCalls
from reprokit.core.observation import Observation
from reprokit.core.outcome import Divergence
from reprokit.worker.numerics.compare import Comparison, NoiseEstimates, add_run
from reprokit.worker.numerics.rounding import Tolerance
from reprokit.worker.snapshot import thaw

# With no float64 run to judge by, a backend's numbers count only when they are this many times beyond rounding.
_GROSS = 30


@CompareCalls.handler
def compare_calls(job: CompareCalls) -> Divergence | None:
    """Without reruns, the answer is only a suspicion."""

    def live(seen: Observation) -> Observation:
        def thawed(tensors: dict[str, Any]) -> dict[str, Any]:
            return {path: thaw(tensor, job.store) for path, tensor in tensors.items()}

        return replace(seen, outputs=thawed(seen.outputs), inputs=thawed(seen.inputs), gradients=thawed(seen.gradients))

    def measure_noise(estimates: NoiseEstimates) -> Iterator[None]:
        for rerun in job.reruns:
            add_run(estimates, live(rerun))
            yield

    def steady(facts: str) -> dict[str, Any]:
        """The facts on which all eager runs agree."""
        items = getattr(job.expected, facts).items()
        return {key: fact for key, fact in items if all(getattr(run, facts).get(key) == fact for run in job.reruns)}

    expected = replace(
        live(job.expected), form=steady("form"), scalars=steady("scalars"), input_form=steady("input_form")
    )
    for rerun in job.reruns:  # a gradient whose noise is not known cannot be judged
        expected.gradients = {path: kept for path, kept in expected.gradients.items() if path in rerun.gradients}
    same_draws = job.expected.rng_after == job.actual.rng_after
    found = Comparison(job.stage, Tolerance(job.rtol, job.atol), measure_noise).divergences(
        expected, live(job.actual), same_draws
    )
    return next((d for d in found if not (job.gross_only and 0 < d.severity < _GROSS)), None)

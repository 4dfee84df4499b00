"""Results that differ from run to run when they should not, and results that do not when they should."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from reprokit.model.observation import ABSENT, Change, Observation
from reprokit.model.outcome import FROZEN, FROZEN_SEEDS, Divergence, Kind, Probe
from reprokit.worker.numerics.rounding import Tolerance, judge
from reprokit.worker.profiling import profiled_by
from reprokit.worker.program import Program, RunFailed

_PAUSE, _MOST_PAUSES = 0.02, 50


def _pausing_at_clocks() -> contextlib.AbstractContextManager[None]:
    """A short duration may well come out the same twice, and a compiled call's holds the compilation."""
    pauses = itertools.count()

    def pause(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and function.__module__ == "time" and next(pauses) < _MOST_PAUSES:
            time.sleep(_PAUSE)

    return profiled_by(pause)


def keep_what_repeats(expected: Observation, program: Program, call: int) -> bool:
    """Take out what a second eager run does not repeat, such as a clock's reading. Tell whether there was any."""
    try:
        with _pausing_at_clocks():
            again = program.observe(program.model(), call)
    except RunFailed:
        return False
    unsteady = [
        (facts, key)
        for name in ("form", "scalars", "input_form")
        for facts in [getattr(expected, name)]
        for key, fact in facts.items()
        if getattr(again, name).get(key) != fact
    ]
    for path in [path for path, fact in expected.facts.items() if again.facts.get(path, ABSENT) != fact]:
        if type(expected.facts[path]) is not float:
            expected.changes[path] = Change(ABSENT, ABSENT)
            unsteady.append((expected.facts, path))
    for kind, tensors in expected.tensors_by_kind().items():
        for path, tensor in tensors.items():
            other = again.tensor(kind, path)
            if tensor is not None and (
                other is None or other.shape != tensor.shape or judge(tensor, other, Tolerance())
            ):
                unsteady.append((tensors, path))
    for held, key in unsteady:
        del held[key]
    return bool(unsteady)


def _seeded_outputs(program: Program, call: int, fn: Callable[..., Any], seed: int) -> dict[str, torch.Tensor]:
    return program.observe(lambda *args: torch.manual_seed(seed) and fn(*args), call, forward_only=True).outputs


def follows_the_seed(program: Program, compiled: Callable[..., Any], call: int) -> bool:
    """Tell whether the results are the same for one seed, and others for some other seed."""
    outputs = partial(_seeded_outputs, program, call, compiled)
    with contextlib.suppress(RunFailed):
        first, again = outputs(0), outputs(0)
        steady = {path: tensor for path, tensor in first.items() if _equal(tensor, again.get(path))}
        others = map(outputs, range(1, 5))
        return any(not _equal(tensor, other.get(path)) for other in others for path, tensor in steady.items())
    return False


def frozen_random_numbers(program: Program, compiled: Callable[..., Any], call: int, stage: str) -> list[Divergence]:
    """Find an output that most seeds change in eager, and none when compiled."""
    outputs = partial(_seeded_outputs, program, call)
    with contextlib.suppress(RunFailed):
        model = program.model()
        first, second = outputs(model, 0), outputs(model, 1)
        random = {path for path, tensor in first.items() if not _equal(tensor, second.get(path))}
        frozen = {path: tensor for path, tensor in outputs(compiled, 0).items() if path in random}
        for seed in range(1, FROZEN_SEEDS):
            again = outputs(compiled, seed) if frozen else {}
            frozen = {path: tensor for path, tensor in frozen.items() if _equal(tensor, again.get(path))}
        for path in frozen:
            runs = [outputs(model, seed)[path] for seed in range(FROZEN_SEEDS)]
            distinct = sum(not any(_equal(run, other) for other in runs[:at]) for at, run in enumerate(runs))
            # Uninitialised memory varies too, but not with the seed.
            if distinct >= FROZEN_SEEDS // 2 and _equal(runs[0], first[path]) and _equal(runs[1], second[path]):
                message = f"{path} is random in eager, and the same for every seed when compiled"
                return [Divergence(stage, Kind.VALUES, message, gist=FROZEN, probe=Probe(path))]
    return []


def _equal(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and torch.equal(tensor, other)

"""Run a call again in other honest ways, to learn how far apart they land."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.compare import Yardsticks, add_run
from reprokit.errors import OutOfMemory, Unsupported
from reprokit.runtime.float64 import float64_ops, widen_in_place
from reprokit.runtime.noise import Shaken
from reprokit.runtime.program import Program, RunFailed
from reprokit.runtime.snapshot import LARGE_TENSOR

_NOISY_RUNS = 6


def measure_noise(
    program: Program, call: int, yardsticks: Yardsticks, reseed: bool = False, alone: bool = False
) -> Iterator[None]:
    """Yields after each run. With `alone`, a float64 run that does not fit now never will, and is left out."""
    model, unchanged = program.model(), set[int]()

    def shaken(mode: Shaken, seed: int, *args: Any) -> Any:
        if reseed:
            torch.manual_seed(seed)
        versions = {index: compat.version_of(arg) for index, arg in enumerate(args) if _is_large(arg)}
        with mode:
            outputs = model(*args)
        unchanged.update(index for index, version in versions.items() if compat.version_of(args[index]) == version)
        return outputs

    # An op may refuse a mode or float64. Each run that works narrows the doubt.
    for run in range(_NOISY_RUNS * (3 if reseed else 1)):
        mode = Shaken(run)
        with torch.autograd.set_multithreading_enabled(False), contextlib.suppress(RunFailed):
            noisy = partial(shaken, mode, run + 1)
            add_run(yardsticks, program.observe(noisy, call, backward_mode=mode, forward_only=_only_values(yardsticks)))
        yield
    needs_gradients = any(kind == "gradients" for kind, _ in yardsticks)
    with contextlib.suppress(RunFailed, Unsupported, *[OutOfMemory] * alone):
        _add_float64_run(program, call, yardsticks, set() if needs_gradients else unchanged)
    yield


def _add_float64_run(program: Program, call: int, yardsticks: Yardsticks, on_use: set[int]) -> None:
    """The arguments at the positions `on_use` are widened op by op, which spares a double-sized copy of a model."""

    def widened(args: Any) -> Any:
        widen_in_place([arg for index, arg in enumerate(args) if index not in on_use])
        return args

    def in_float64(*args: Any) -> Any:
        with float64_ops([args[index] for index in on_use]), torch.no_grad() if on_use else contextlib.nullcontext():
            return program.model()(*args)

    exact = program.observe(in_float64, call, convert=widened, forward_only=_only_values(yardsticks))
    add_run(yardsticks, exact, float64=True)


def _only_values(yardsticks: Yardsticks) -> bool:
    return all(kind == "values" for kind, _ in yardsticks)


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.nbytes >= LARGE_TENSOR

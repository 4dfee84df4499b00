"""Run a call again in other correct ways, to learn how far apart they land."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import OutOfMemory, Unsupported
from reprokit.model.outcome import Kind
from reprokit.protocol.jobs import Running
from reprokit.recorder.values.snapshot import LARGE_TENSOR, unsupported_kind
from reprokit.worker import channel
from reprokit.worker.numerics.compare import NoiseEstimates, add_run
from reprokit.worker.numerics.float64 import float64_ops, widen_in_place
from reprokit.worker.numerics.loops import plain_loops
from reprokit.worker.numerics.noise import NOISY_RUNS, RoundingNoiseMode
from reprokit.worker.program import Program, RunFailed

_MOST_RUNS = 24
_SLIGHT_LOSS = 0.1  # of the largest element


def measure_noise(
    program: Program,
    call: int,
    estimates: NoiseEstimates,
    reseed: bool = False,
    alone: bool = False,
    in_float64: bool = True,
    wants_more: Callable[[], bool] = lambda: False,
) -> Generator[None]:
    """Yields after each run. With `alone`, a float64 run that does not fit now never will, and is left out.

    After the usual runs, more follow for as long as `wants_more`.
    """
    channel.emit(Running(call, None, is_judging=True))
    try:
        with plain_loops(program.namespace):
            yield from _measure_noise(program, call, estimates, reseed, alone, in_float64, wants_more)
    finally:
        channel.emit(Running(call, None))
        if program.runnable.cuda:
            torch.cuda.empty_cache()  # other workers may need what these runs took


def _measure_noise(
    program: Program,
    call: int,
    estimates: NoiseEstimates,
    reseed: bool,
    alone: bool,
    wide: bool,
    wants_more: Callable[[], bool],
) -> Iterator[None]:
    model, unchanged = program.model(), set[int]()

    def with_noise(mode: RoundingNoiseMode, seed: int, *args: Any) -> Any:
        if reseed:
            torch.manual_seed(seed)
            if numpy := sys.modules.get("numpy.random"):
                numpy.seed(seed)
        versions = {index: compat.tensors.version_of(arg) for index, arg in enumerate(args) if _is_large(arg)}
        with mode:
            outputs = model(*args)
        unchanged.update(
            index for index, version in versions.items() if compat.tensors.version_of(args[index]) == version
        )
        return outputs

    def add_noisy_run(run: int) -> None:
        mode = RoundingNoiseMode(run)
        # An op may refuse a mode or float64. Each run that works makes the estimate better.
        with torch.autograd.set_multithreading_enabled(False), contextlib.suppress(RunFailed):
            noisy = partial(with_noise, mode, run + 1)
            add_run(estimates, program.observe(noisy, call, backward_mode=mode, forward_only=_only_values(estimates)))

    usual = NOISY_RUNS * (3 if reseed else 1)
    yield from map(add_noisy_run, range(usual))
    needs_gradients = any(kind == Kind.GRADIENTS for kind, _ in estimates)
    if needs_gradients and program.runnable.has_saved_tensor_hooks:
        with contextlib.suppress(RunFailed):
            _add_run_without_hooks(program, call, estimates)
    with contextlib.suppress(RunFailed, Unsupported, *([OutOfMemory] if alone else [])):
        if wide and not program.runnable.has_subclasses:  # which state their own dtypes
            differentiates = needs_gradients or program.runnable.takes_gradients
            _add_float64_run(program, call, estimates, set() if differentiates else unchanged)
    for estimate in estimates.values():
        estimate.is_complete = True
    yield
    yield from map(add_noisy_run, itertools.takewhile(lambda _: wants_more(), range(usual, _MOST_RUNS)))


def _add_run_without_hooks(program: Program, call: int, estimates: NoiseEstimates) -> None:
    """What hooks lose by compressing is rounding too, as long as it is slight."""

    def without_hooks(*args: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            return program.model()(*args)

    lossless = program.observe(without_hooks, call)
    for (kind, path), estimate in estimates.items():
        tensor = lossless.tensor(kind, path)
        if tensor is not None and tensor.shape == estimate.shape and estimate.error_of(tensor) < _SLIGHT_LOSS:
            estimate.add_run(tensor)


def _add_float64_run(program: Program, call: int, estimates: NoiseEstimates, on_use: set[int]) -> None:
    """The arguments at the positions `on_use` are widened op by op, which spares a double-sized copy of a model."""

    def widened(args: Any) -> Any:
        widen_in_place([arg for index, arg in enumerate(args) if index not in on_use])
        return args

    def in_float64(*args: Any) -> Any:
        with float64_ops([args[index] for index in on_use]), torch.no_grad() if on_use else contextlib.nullcontext():
            return program.model()(*args)

    recomputes = program.recomputes or not program.runnable.may_differentiate  # it takes several times eager's memory
    exact = program.observe(
        in_float64, call, convert=widened, forward_only=_only_values(estimates), recomputes=recomputes
    )
    add_run(estimates, exact, float64=True)


def _only_values(estimates: NoiseEstimates) -> bool:
    return all(kind == Kind.VALUES for kind, _ in estimates)


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and not unsupported_kind(value) and value.nbytes >= LARGE_TENSOR

"""Compare each buffer that a kernel wrote with its own ops in float64, on the buffers that the kernel read."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch

from reprokit import compat
from reprokit.model.blame import KERNEL, LOWERING, NO_MEMORY
from reprokit.model.margins import Margin
from reprokit.worker.numerics.chunks import relative_error
from reprokit.worker.numerics.estimate import NoiseEstimate
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Node
from reprokit.worker.numerics.exact.interpreter import Execute, as_it_is, in_float64, interpret
from reprokit.worker.numerics.exact.parts import room_for
from reprokit.worker.numerics.exact.recording import KernelRun, copies
from reprokit.worker.numerics.exact.slices import Slicing, necks, slicing_for
from reprokit.worker.numerics.exact.suspects import Suspect
from reprokit.worker.numerics.float64 import WIDER
from reprokit.worker.numerics.noise import NOISY_RUNS, UNINITIALISED, RoundingNoiseMode
from reprokit.worker.numerics.rounding import Tolerance, judge

Result = Suspect | str | None  # a string says why a buffer cannot be compared, and None that it is right
Evaluate = Callable[..., Any]  # runs a region's ops in the given way

RANDOM = "its ops draw random numbers or read uninitialised memory"
NOT_RUNNABLE = "its ops do not run outside the compiler"
INTERNAL = "it is an operator's private state"
STALE = "no kernel stores the value in it"

_ROUNDED_ONCE = 0.75  # ulps of a half type, in norm. Rounding a result to it gives about 0.25.
_ABOVE_NOISE = 2.5
_ROOM_FOR_A_SLICE = 2**32  # bytes. Larger slices would be no faster.
_HALF_TYPES = (torch.float16, torch.bfloat16)


class _NotRunnable(Exception):
    pass


def _in_float64(evaluate: Evaluate) -> Any:
    try:
        return evaluate(in_float64)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise _NotRunnable from error


class KernelComparison:
    def __init__(self, run: KernelRun) -> None:
        self.run, self.graph = run, run.lowered.graph
        self._room = room_for(self.graph)
        self.compared, self.left_out = 0, Counter(run.left_out)

    def suspects(self) -> list[Suspect]:
        found = []
        with torch.no_grad():
            for nodes in self._kept(self.run.choice.compared):
                for node, result in self._check(nodes, self.run.written):
                    if isinstance(result, Suspect) and self._is_stale(node, self._kept(self.run.choice.readers)):
                        del self.run.written[node]
                        result = STALE
                    if isinstance(result, str):
                        self.left_out[result] += 1
                    else:
                        self.compared += 1
                        found += [result] if result else []
        return found

    def _kept(self, groups: list[list[Node]]) -> list[list[Node]]:
        return list(filter(None, ([node for node in nodes if node in self.run.written] for nodes in groups)))

    def _check(self, nodes: list[Node], known: Collection[Node]) -> list[tuple[Node, Result]]:
        region = self.graph.region(nodes, known)
        if any(op.is_random or op.name in UNINITIALISED for op in region.ops):
            return [(node, RANDOM) for node in nodes]
        results: dict[Node, Result] = {}
        try:
            slicing, inputs = self._sliced(nodes, known)
            for index, evaluate in enumerate(self._slices(slicing, inputs)):
                written = {node: slicing.cut(node, self.run.written[node], index) for node in nodes}
                for node, result in self._check_slice(region, evaluate, written):
                    results[node] = results.get(node) or result
                if all(results.values()):
                    break
        except torch.OutOfMemoryError:
            return [(node, results.get(node) or NO_MEMORY) for node in nodes]
        except _NotRunnable:
            return [(node, results.get(node) or NOT_RUNNABLE) for node in nodes]
        return list(results.items())

    def _sliced(self, nodes: list[Node], known: Collection[Node]) -> tuple[Slicing, dict[Node, Any]]:
        """Return how to evaluate the nodes, and on what. A sum over all rows gets its terms by slices first."""
        wanted, terms = min(self._room, _ROOM_FOR_A_SLICE), dict[Node, Any]()
        slicing = slicing_for(region := self.graph.region(nodes, known), wanted)
        for neck in (neck for neck in necks(region) if neck not in nodes) if slicing.needs > wanted else ():
            inner, inputs = self._sliced([neck], known)
            rows = [_in_float64(evaluate)[0] for evaluate in self._slices(inner, inputs)]
            whole = torch.cat(rows, inner.dims[neck]) if inner.count > 1 else rows[0]
            terms[neck] = whole.to(compat.graphs.example_value(neck).dtype)
        slicing = slicing_for(self.graph.region(nodes, {*known, *terms}), wanted) if terms else slicing
        if slicing.needs > self._room:
            raise torch.OutOfMemoryError
        return slicing, {node: terms[node] if node in terms else self._input(node) for node in slicing.region.inputs}

    def _slices(self, slicing: Slicing, inputs: dict[Node, Any]) -> Iterator[Evaluate]:
        for index in range(slicing.count):
            given = {node: slicing.cut(node, value, index) for node, value in inputs.items()}
            yield partial(self._evaluate, slicing.graph(index), given)

    def _check_slice(
        self, region: FrozenGraph, evaluate: Evaluate, written: dict[Node, torch.Tensor]
    ) -> Iterator[tuple[Node, Result]]:
        exact = _in_float64(evaluate)
        for position, (want, (node, got)) in enumerate(zip(exact, written.items(), strict=True)):
            if not torch.is_tensor(want) or want.shape != got.shape or _wide_dtype(want) != _wide_dtype(got):
                yield node, INTERNAL
            else:
                verdict = self._judge(evaluate, position, want, got.to(want.device))
                yield node, self._suspect(region, node, *verdict) if verdict else None

    def _is_stale(self, node: Node, later: list[list[Node]]) -> bool:
        """Tell whether all that follows from a wrong buffer is as if it were right. Then no kernel has read it."""
        known = self.run.written
        outputs = self.graph.operands[self.graph.ops[-1].node]
        if any(self.graph.owner[output] is self.graph.owner[node] for output in outputs):
            return False

        def is_right(nodes: list[Node], given: Collection[Node]) -> bool:
            return all(result is None for _, result in self._check(nodes, given))

        readers = (nodes for nodes in later if node in self.graph.region(nodes, known).inputs)
        verdicts = (not is_right(nodes, known) and is_right(nodes, known.keys() - {node}) for nodes in readers)
        return next(verdicts, False) and all(verdicts)

    def _judge(
        self, evaluate: Evaluate, position: int, exact: torch.Tensor, got: torch.Tensor
    ) -> tuple[float, bool] | None:
        """Return the error and whether it is clear, unless rounding explains it."""
        expected = exact.to(got.dtype)
        mismatch = judge(expected, got, Tolerance())
        is_half = got.dtype in _HALF_TYPES
        error = relative_error(exact, got) if mismatch or is_half else 0.0
        in_norm = is_half and error > _ROUNDED_ONCE * torch.finfo(got.dtype).eps
        if not (mismatch or in_norm):
            return None
        estimate = NoiseEstimate(expected)
        for number, results in enumerate(self._other_runs(evaluate)):
            if results is None or not torch.is_tensor(other := results[position]) or other.shape != exact.shape:
                continue
            estimate.add_run(other)
            # The later runs exaggerate, so that no single element is missed.
            in_norm &= number > 1 or error > _ABOVE_NOISE * relative_error(exact, other)
            if not ((mismatch := judge(expected, got, Tolerance(), estimate)) or in_norm):
                return None
        estimate.is_complete = True
        mismatch = judge(expected, got, Tolerance(), estimate)
        if not (mismatch or in_norm):
            return None
        return error, bool(mismatch and mismatch.severity > Margin.OF_A_STEP and estimate.runs > 2)

    def _other_runs(self, evaluate: Evaluate) -> Iterator[list[Any] | None]:
        """Yield what other correct kernels might write, or None for a way that the ops refuse."""
        # A kernel may read a value before it is rounded into the buffer that is seen here.
        ways: list[tuple[Execute, Any]] = [(in_float64, contextlib.nullcontext()), (as_it_is, contextlib.nullcontext())]
        ways += [(as_it_is, RoundingNoiseMode(run)) for run in range(NOISY_RUNS)]
        for number, (execute, mode) in enumerate(ways):
            try:
                yield evaluate(execute, mode, unround=number if number != 1 else None)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                yield None

    def _input(self, node: Node) -> Any:
        is_given = self.graph.by_node[node].kind == "placeholder"
        return self.run.input(node) if is_given else self.run.on_its_device(node, self.run.written)

    def _evaluate(
        self,
        region: FrozenGraph,
        given: dict[Node, Any],
        execute: Execute,
        mode: Any = None,
        unround: int | None = None,
    ) -> Any:
        widen, inputs = execute is in_float64, []
        for node, value in given.items():
            if self.graph.by_node[node].kind != "placeholder":
                inputs.append(value if unround is None else _unrounded(value, unround, widen))
            else:
                inputs += copies([_detached(value)], lambda _: True, widen) if node in region.writers else [value]
        with mode or contextlib.nullcontext():
            return interpret(region, inputs, execute)

    def _suspect(self, region: FrozenGraph, node: Node, error: float, is_clear: bool) -> Suspect:
        ops, phase = [op for op in region.ops if op.is_call], self.run.lowered.phase
        computing = [op for op in ops if not op.is_view] or ops
        if replaced := [op for op in ops if compat.compilation.has_users_lowering(op.target)]:
            return Suspect(LOWERING, replaced[0].label, replaced, computing, error, phase, is_clear, node)
        kernels = self.run.lowered.kernels
        name = next((kernels[op.node] for op in reversed(ops) if op.node in kernels), None)
        return Suspect(KERNEL, kernels.get(node) or name or "call", computing, ops, error, phase, is_clear, node)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return WIDER.get(tensor.dtype, tensor.dtype)


def _unrounded(value: torch.Tensor, seed: int, widen: bool) -> torch.Tensor:
    """Move each element within the interval that rounds to it, or by one step if its dtype stays."""
    if value.dtype not in WIDER or value.is_complex():
        return value
    seeded = torch.Generator(value.device).manual_seed(seed)
    steps = torch.rand(value.shape, generator=seeded, device=value.device, dtype=torch.float32).sub_(0.5)
    info, wide = torch.finfo(value.dtype), value.double()
    # Gradients in float16 are often subnormal, or rounded to zero.
    spacing = wide.abs().clamp_min_(info.tiny if value.dtype == torch.float16 else 0).mul_(info.eps)
    moved = wide + spacing.mul_(steps).mul_(1 if widen else 2)
    return moved if widen else torch.empty_like(value).copy_(moved.where(moved.to(value.dtype).isfinite(), value))

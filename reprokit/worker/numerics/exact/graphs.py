"""Compare a graph in float64 with what the compiler made of it, and find the step that changed its results.

With every dtype widened, a correct rewrite changes nothing that matters, however many layers follow it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.compilation import JOINT, PRE_GRAD
from reprokit.model.blame import AOT_AUTOGRAD, DECOMPOSITION, PASS
from reprokit.recorder.values.observe import restore_rng
from reprokit.worker.numerics.exact.fingerprints import Fingerprint, Fingerprints, fingerprint, largest_distance
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Node, Op
from reprokit.worker.numerics.exact.interpreter import in_float64, interpret
from reprokit.worker.numerics.exact.recording import GraphRun, Phase, Recording, copies
from reprokit.worker.numerics.exact.suspects import Suspect
from reprokit.worker.numerics.float64 import default_dtype

NOTICED = 1e-6  # constants that were rounded to float32 stay below it
_SLIGHT = 1e-4
_MOST_PASSES = 3
_AMPLIFIED = 30  # how much larger than at its source an error may be in the results
_MOST_LINES = 4


@dataclass
class Trace:
    """The fingerprints of one run. Those of the values inside are only taken to find a difference."""

    results: list[Fingerprint | None] = field(default_factory=list)
    values: dict[Node, Fingerprint | None] = field(default_factory=dict)
    gradients: dict[Node, Fingerprint | None] = field(default_factory=dict)  # in the order of the backward pass

    def note(self, op: Op, value: Any) -> None:
        self.values[op.node] = fingerprint(value)
        if isinstance(value, torch.Tensor) and value.requires_grad:
            value.register_hook(lambda gradient: self.gradients.update({op.node: fingerprint(gradient)}))

    def distance(self, other: Trace) -> float:
        return largest_distance(self.results, other.results) if len(self.results) == len(other.results) else 1.0


class GraphComparison:
    def __init__(self, recording: Recording, run: GraphRun) -> None:
        self.recording, self.run = recording, run
        self.backward = run.has_backward
        self.inputs: dict[str, list[Any]] = {}  # of the forward and the backward graph, widened

    def suspects(self) -> list[Suspect]:
        with default_dtype(torch.float64):
            reference = self._torch_level(self.run.graph)
            error = reference.distance(self._compiled())
            if error <= NOTICED or self._is_own_rounding(error, reference):
                return []
            self._compiled(keep_inputs=True)
            found = [suspect for phase in self._phases() for suspect in self._search(*phase)][:_MOST_PASSES]
            if error > _AMPLIFIED * sum(suspect.error for suspect in found):
                found.append(self._before_the_passes(error))
            return found

    def _is_own_rounding(self, error: float, reference: Trace) -> bool:
        """Kernels that add atomically round otherwise each time, and a model can amplify that even in float64."""
        return error < _SLIGHT and error < _AMPLIFIED * reference.distance(self._torch_level(self.run.graph))

    # Runs

    def _torch_level(self, graph: FrozenGraph, inside: bool = False) -> Trace:
        trace = Trace()
        return self._call(lambda *inputs: interpret(graph, inputs, in_float64, trace.note if inside else None), trace)

    def _compiled(self, keep_inputs: bool = False) -> Trace:
        """Call what the backend returned, with the graphs in place of their kernels.

        AOTAutograd's wrappers then apply its calling convention, whatever that is in this release.
        """

        def without_kernels(run_kernels: Any, compiled: Any, inputs: list[Any]) -> Any:
            lowered, given = self.recording.lowered(compiled), list(inputs)
            inputs.clear()
            if keep_inputs:
                self.inputs[lowered.phase] = copies([_detached(value) for value in given], lowered.mutated.__contains__)
            with torch.no_grad():
                return list(interpret(lowered.runnable_graph, given, in_float64))

        with compat.compilation.compiled_graph_calls(without_kernels):
            return self._call(self.run.function, Trace())

    def _call(self, function: Callable[..., Any], trace: Trace) -> Trace:
        run, recorded = self.run, self.run.inputs
        leaves = copies(recorded if self.backward else list(map(_detached, recorded)), run.mutated.__contains__, True)
        count = len(leaves) - len(run.attributes)
        with _standing_in(run.attributes, leaves[count:]):
            return self._call_on(function, leaves[:count], trace)

    def _call_on(self, function: Callable[..., Any], leaves: list[Any], trace: Trace) -> Trace:
        run, recorded = self.run, self.run.inputs
        restore_rng(run.rng)
        with torch.set_grad_enabled(run.grad_enabled):
            # A leaf that requires grad cannot be changed in place.
            inputs = [v.clone() if at in run.mutated and _is_live(v) else v for at, v in enumerate(leaves)]
            outputs = compat.tree_leaves(function(*inputs))
        after = zip([*inputs, *run.attributes], recorded, strict=True)
        changed = [value for value, old in after if not _shares_memory(value, old)]
        trace.results = [fingerprint(value) for value in (*outputs, *changed)]
        if self.backward and (live := {at: out for at, out in enumerate(outputs) if _is_live(out)}):
            cotangents = [_cotangent(out, seed) for seed, out in live.items()]
            wanted = list(filter(_is_live, [*leaves, *run.attributes]))
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(list(live.values()), wanted, cotangents, allow_unused=True)
            trace.results += map(fingerprint, gradients)
        return trace

    def _aten_level(self, phase: str, graph: FrozenGraph, inside: bool = False) -> Trace:
        """Run a forward, backward or joint graph on the inputs that the compiled call gave them."""
        trace, given = Trace(), self._joint_inputs(graph) if phase == JOINT else self.inputs[phase]
        fresh = copies(given, lambda at: graph.inputs[at] in graph.writers)
        restore_rng(self.run.rng)
        with torch.no_grad():
            outputs = compat.tree_leaves(interpret(graph, fresh, in_float64, trace.note if inside else None))
        changed = [value for value, old in zip(fresh, given, strict=True) if not _shares_memory(value, old)]
        trace.results = [fingerprint(value) for value in (*outputs, *changed)]
        return trace

    def _joint_inputs(self, graph: FrozenGraph) -> list[Any]:
        by_name = {
            node.name: value
            for lowered in reversed(self.run.lowered)
            for node, value in zip(lowered.graph.inputs, self.inputs.get(lowered.phase, ()), strict=False)
        }
        return [by_name[node.name] for node in graph.inputs]

    # The search

    def _phases(self) -> Iterator[tuple[Phase, Callable[..., Trace], str]]:
        """Yield each series of passes, with the way to run its graphs and the pass of the call that they are for."""
        for phase in self.run.phases:
            if phase.name == PRE_GRAD:
                steps = [("", self.run.graph), ("of the backend, before Inductor", phase.steps[0][1]), *phase.steps[1:]]
                yield Phase(PRE_GRAD, steps), self._torch_level, "forward"
            elif phase.name == JOINT:
                yield phase, partial(self._aten_level, JOINT), "forward"
        for lowered in self.run.lowered:
            if lowered.phase in self.inputs:
                yield lowered.passes, partial(self._aten_level, lowered.phase), lowered.phase

    def _search(self, phase: Phase, run: Callable[..., Trace], direction: str) -> Iterator[Suspect]:
        """Halve the series until each change lies between two graphs that can be run."""

        @cache
        def trace(step: int) -> Trace | None:
            with contextlib.suppress(Exception):  # a pass may leave its nodes unsorted, or ones that take no tensors
                return run(phase.steps[step][1])
            return None

        def changes(first: int, last: int) -> Iterator[tuple[int, int, float]]:
            before, after = trace(first), trace(last)
            if before and after and (error := before.distance(after)) > NOTICED:
                by_centrality = sorted(range(first + 1, last), key=lambda step: abs(2 * step - first - last))
                if (middle := next(filter(trace, by_centrality), None)) is None:
                    yield first, last, error
                else:
                    yield from changes(first, middle)
                    yield from changes(middle, last)

        end = next(filter(trace, range(len(phase.steps) - 1, 0, -1)), 0)
        for first, last, error in changes(0, end) if end else ():
            before, (name, after) = phase.steps[first][1], (phase.steps[first + 1][0], phase.steps[last][1])
            traces = run(before, inside=True), run(after, inside=True)
            old = _first_wrong(before, traces[0], traces[1], error)
            new = _first_wrong(after, traces[1], traces[0], error)
            # What the pass took out or put in says more than the first op that it left alone.
            edited = [op for op in old if op.node not in after.by_node] + [
                o for o in new if o.node not in before.by_node
            ]
            near = [before.by_node.get(n) for op in edited for n in after.operands.get(op.node, ())]
            if match := next(filter(None, (self.recording.patterns.get(op.node) for op in old if op in edited)), None):
                matched = [op for op in before.ops if op.node in match.nodes]
                yield Suspect(PASS, match.pattern, matched, old, error, direction, place=match.place)
            else:
                yield Suspect(PASS, name, edited or new or old, [*filter(None, near), *old], error, direction)

    def _before_the_passes(self, error: float) -> Suspect:
        """Blame what no pass explains: the partitioner, a decomposition, or the rest of AOTAutograd."""
        graph, reference = self.run.graph, self._torch_level(self.run.graph, inside=True)
        decomposed = {each.phase: each.passes.steps[0][1] for each in self.run.lowered if each.phase in self.inputs}
        traces = {phase: self._aten_level(phase, each, inside=True) for phase, each in decomposed.items()}
        # A decomposition may have the right value midway, and spoil it afterwards.
        finished = _handed_on(decomposed["forward"], traces["forward"])
        wrong, direction = _first_wrong(graph, reference, finished, error), "forward"
        if not wrong and "backward" in traces:
            known, direction = Fingerprints(traces["backward"].values.values()), "backward"
            lost = (n for n, one in reference.gradients.items() if one and known.nearest(one) > _tolerance(error))
            wrong = [op for node in list(lost)[:1] for op in graph.users(node)][:_MOST_LINES]
        if self._partition_differs():
            return Suspect(PASS, "partitioner", wrong, [], error, direction)
        lines = {op.node.stack_trace for op in wrong}
        made = [op for op in decomposed[direction].ops if op.is_call and op.node.stack_trace in lines]
        originals = (compat.compilation.decomposed_from(op.node, op.target) for op in made)
        if original := next(filter(None, originals), None):
            return Suspect(DECOMPOSITION, str(original), wrong, [], error, direction)
        return Suspect(PASS, AOT_AUTOGRAD, wrong, [], error, direction)

    def _partition_differs(self) -> bool:
        joint = [phase.steps[-1][1] for phase in self.run.phases if phase.name == JOINT]
        with contextlib.suppress(Exception):
            parts = [self._aten_level(each.phase, each.passes.steps[0][1]) for each in self.run.lowered]
            known = Fingerprints(one for part in parts for one in part.results)
            whole = self._aten_level(JOINT, joint[-1]).results
            return self.backward and any(known.nearest(one) > NOTICED for one in whole if one)
        return False


@contextlib.contextmanager
def _standing_in(tensors: list[torch.Tensor], stand_ins: list[torch.Tensor]) -> Iterator[None]:
    """Give these tensors other data for a while. Compiled code holds the objects themselves."""
    real = [tensor.data for tensor in tensors]
    try:
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            tensor.data = stand_in.data
        yield
    finally:
        for tensor, data in zip(tensors, real, strict=True):
            tensor.data = data


def _tolerance(error: float) -> float:
    return min(error / _AMPLIFIED, 1e-3)


def _handed_on(graph: FrozenGraph, trace: Trace) -> Trace:
    """Return the values that leave the decomposition which made them."""
    origin = compat.compilation.origin_of
    leaving = {node for op in graph.ops for node in graph.operands[op.node] if origin(node) != origin(op.node)}
    return Trace(values={node: one for node, one in trace.values.items() if node in leaving})


def _first_wrong(graph: FrozenGraph, own: Trace, other: Trace, error: float) -> list[Op]:
    """Return the first op whose value the other run lacks, and from which such values lead to a result.

    A rewrite has values of its own too, but it comes back to one that both runs have.
    """
    known, tolerance = Fingerprints(other.values.values()), _tolerance(error)
    wanted = {*graph.operands[graph.ops[-1].node], *(op.node for op in graph.ops if op.is_call and not op.node.users)}
    first: list[Op] = []
    for op in reversed(graph.ops):
        value = own.values.get(op.node)
        if op.node in wanted and op.is_call and (value is None or known.nearest(value) > tolerance):
            wanted.update(graph.operands[op.node])
            first = [op] if value and not op.is_view else first
            # A tuple has no fingerprint, so it is wrong if an element is.
            first = [graph.by_node[op.args[0]]] if value and op.name == "getitem" else first
    return first


def _is_live(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _detached(value: Any) -> Any:
    return value.detach() if _is_live(value) else value


def _shares_memory(value: Any, other: Any) -> bool:
    return not isinstance(value, torch.Tensor) or compat.tensors.storage_id(value) == compat.tensors.storage_id(other)


def _cotangent(output: torch.Tensor, seed: int) -> torch.Tensor:
    seeded = torch.Generator(output.device).manual_seed(seed)
    return torch.randn(output.shape, generator=seeded, dtype=output.dtype, device=output.device)

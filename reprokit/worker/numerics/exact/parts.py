"""Choose the statements that stand for a graph which is too large to be run whole in float64."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from reprokit import compat
from reprokit.worker.memory import free_bytes
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Op, layout_of, wide_bytes
from reprokit.worker.numerics.exact.recording import GraphRun

_COPIES = 6  # of its largest value, that one op and its gradient may hold
_WINDOW = 8  # statements in a row that stay together, so that the passes find their patterns
_WORTH_CUTTING = 2**30  # bytes in float64. Below that, running the repeats is faster than tracing once more.


@dataclass
class _Statement:
    form: list[str] = field(default_factory=list)  # of its ops, and of what the compiler has made of them
    sizes: list[int] = field(default_factory=list)


def room_for(graph: FrozenGraph, of_an_idle_gpu: int = 0) -> int:
    """Return the bytes that a run in float64 may take: now, or else once other workers have left its GPU."""
    values = (compat.graphs.example_value(op.node) for op in graph.ops if op.node)
    devices = {value.device for value in values if torch.is_tensor(value)}
    free = (max(free_bytes(device), of_an_idle_gpu) for device in devices if device.type == "cuda")
    return (min(free, default=0) or free_bytes(torch.device("cpu"))) * 3 // 4


def needs(sizes: Iterable[int], backward: bool) -> int:
    """Estimate the bytes that a run takes whose values have these sizes."""
    sizes = list(sizes)
    return _COPIES * max(sizes, default=0) + (2 * sum(sizes) if backward else 0)


def _sizes(graph: FrozenGraph, op: Op) -> Iterator[int]:
    """Yield the bytes of what an op makes, and of the inputs and subgraphs that it reads."""
    if op.is_call:
        yield 0 if op.is_view else wide_bytes(op.node)
        for operand in map(graph.by_node.__getitem__, graph.operands[op.node]):
            if isinstance(body := operand.target, FrozenGraph):
                yield from (wide_bytes(inner.node) for inner in body.ops if inner.is_call and not inner.is_view)
            elif not operand.is_call:
                yield wide_bytes(operand.node)


def parts_of(
    run: GraphRun, line_of: Callable[[Op], int | None], of_an_idle_gpu: int
) -> tuple[list[tuple[int, ...]], bool] | None:
    """Return the statements of each part, and whether they stand for all. None if the whole graph is to be run."""
    room = room_for(run.graph, of_an_idle_gpu)
    sizes = [size for op in run.graph.ops for size in _sizes(run.graph, op)]
    is_small = needs(sizes, run.has_backward) <= room
    if is_small and sum(sizes) < _WORTH_CUTTING:
        return None
    statements = _statements(run, line_of)
    lines = sorted(statements)
    chosen = [lines[at] for at in first_and_last([tuple(statements[line].form) for line in lines])]
    if not chosen or (is_small and 2 * sum(sum(statements[line].sizes) for line in chosen) > sum(sizes)):
        return None
    fitting = [line for line in chosen if needs(statements[line].sizes, run.has_backward) <= room]
    parts: list[list[int]] = []
    held: list[int] = []
    for line in fitting:
        held += statements[line].sizes
        if not parts or needs(held, run.has_backward) > room:
            parts.append([])
            held = list(statements[line].sizes)
        parts[-1].append(line)
    return list(map(tuple, parts)), fitting == chosen


def first_and_last(forms: Sequence[Hashable]) -> list[int]:
    """Return the positions that hold the first and the last of each distinct row of forms."""
    starts: dict[Hashable, list[int]] = defaultdict(list)
    for at in range(max(len(forms) - _WINDOW, 0) + 1):
        starts[tuple(forms[at : at + _WINDOW])].append(at)
    rows = (range(len(forms))[at : at + _WINDOW] for each in starts.values() for at in (each[0], each[-1]))
    return sorted({at for row in rows for at in row})


def _statements(run: GraphRun, line_of: Callable[[Op], int | None]) -> dict[int, _Statement]:
    """A layer that the passes have treated in a way of its own is no repeat."""
    statements: dict[int, _Statement] = defaultdict(_Statement)
    for graph in (run.graph, *(lowered.graph for lowered in run.lowered)):
        line = None
        for op in (op for op in graph.ops if op.is_call):
            line = line if (own := line_of(op)) is None else own  # a node that a pass has made may have none
            if line is not None:
                statements[line].form.append(repr((op.label, op.with_operands(layout_of), layout_of(op.node))))
                statements[line].sizes += _sizes(graph, op) if graph is run.graph else ()
    return statements

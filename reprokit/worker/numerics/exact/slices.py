"""Evaluate a kernel's ops on a few rows at a time, where its values are too large for float64."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx.node import map_arg

from reprokit import compat
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Node, Op, wide_bytes
from reprokit.worker.numerics.exact.parts import needs

Dims = list[tuple[Node, int | None]]  # operands, each with the dimension that is cut, or None if all of it is read

_ELEMENTWISE = ("convert_element_type", "_to_copy", "clone", "alias", "fma", "expand", "full")
_RESHAPES = ("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "var_mean", "prepare_softmax_online")
_SIZE_ARGUMENT = {"view": 1, "reshape": 1, "_unsafe_view": 1, "expand": 1, "full": 0}
_MOST_SLICES = 512


@dataclass(frozen=True)
class Slicing:
    """A region in `count` equal slices. The values that `dims` leaves out are computed whole for each."""

    region: FrozenGraph
    dims: dict[Node, int]
    count: int

    def cut(self, node: Node, value: Any, index: int) -> Any:
        return _narrowed(value, self.dims[node], index, self.count) if node in self.dims else value

    def graph(self, index: int) -> FrozenGraph:
        """Return the graph of one slice, which takes inputs that have been cut."""
        ops: list[Op] = []
        for op in self.region.ops:
            if op.is_call and op.node in self.dims:
                cuts: dict[Node, Node] = {}
                for operand, dim in _operand_dims(op, self.dims[op.node]) or ():
                    if dim is not None and operand not in self.dims:
                        cuts[operand] = torch.fx.Graph().placeholder(operand.name)
                        cuts[operand].meta = operand.meta
                        ops.append(Op(cuts[operand], "call_function", _narrowed, (operand, dim, index, self.count), {}))
                args, kwargs = map_arg((op.args, op.kwargs), lambda operand, cuts=cuts: cuts.get(operand, operand))
                op = op._replace(args=self._resized(op, args), kwargs=kwargs)
            ops.append(op)
        return FrozenGraph(tuple(ops))

    def _resized(self, op: Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if (at := _SIZE_ARGUMENT.get(op.name)) is None:
            return args
        shape = _shape(op.node)
        shape[self.dims[op.node]] //= self.count
        return *args[:at], shape, *args[at + 1 :]

    @cached_property
    def needs(self) -> int:
        """Return the bytes that a run takes."""
        bodies = (inner for op in self.region.ops if isinstance(op.target, FrozenGraph) for inner in op.target.ops)
        sized = (op.node for op in (*self.region.ops, *bodies) if op.node and not op.is_view)
        return needs((wide_bytes(node) // (self.count if node in self.dims else 1) for node in sized), False)


def slicing_for(region: FrozenGraph, wanted: int) -> Slicing:
    """Return the fewest slices whose runs take at most `wanted` bytes, or else those that take the least."""
    best, results = Slicing(region, {}, 1), region.ops[-1].args[0]
    for dim in range(min(len(_shape(node)) for node in results)):
        dims = _cut_along(region, dim) if best.needs > wanted else {}
        rows = math.gcd(*(_shape(node)[at] for node, at in dims.items())) if dims.keys() >= set(results) else 1
        for count in (count for count in range(2, min(rows, _MOST_SLICES) + 1) if rows % count == 0):
            if best.needs > max(wanted, (other := Slicing(region, dims, count)).needs):
                best = other
    return best


def necks(region: FrozenGraph) -> list[Node]:
    """Return the small values that are taken from the largest, as a loss takes one logit of each row."""
    largest = max(wide_bytes(op.node) for op in region.ops)
    small = (op.node for op in region.ops if op.is_call and wide_bytes(op.node) < largest // 16)
    single = (node for node in small if torch.is_tensor(compat.graphs.example_value(node)))
    return [node for node in single if largest in map(wide_bytes, region.operands[node])]


def _cut_along(region: FrozenGraph, dim: int) -> dict[Node, int]:
    """Return the values of which a slice is enough for one of the results, each with its dimension."""
    asked: dict[Node, set[int | None]] = defaultdict(set, {node: {dim} for node in region.ops[-1].args[0]})
    dims: dict[Node, int] = {}
    for op in () if region.writers else reversed(region.ops[:-1]):
        own = next(iter(asked[op.node])) if len(asked[op.node]) == 1 else None
        operands = None if own is None else _operand_dims(op, own) if op.is_call else []
        if own is not None and operands is not None:
            dims[op.node] = own
        for operand in region.operands[op.node]:
            asked[operand].add(dict(operands or ()).get(operand))
    return dims


def _operand_dims(op: Op, dim: int) -> Dims | None:
    """Tell where the operands are cut for a slice of the result. None if that is not known of this op."""
    shape = _shape(op.node)
    first: Node = op.args[0] if op.args else None
    tensors = [node for node in compat.tree_leaves((op.args, op.kwargs)) if _shape(node)]

    def broadcast(node: Node) -> tuple[Node, int | None]:
        at = dim - len(shape) + len(_shape(node))
        return node, at if at >= 0 and _shape(node)[at] == shape[dim] else None

    found: Dims | None = None
    if torch.Tag.pointwise in getattr(op.target, "tags", ()) or op.name in _ELEMENTWISE:
        found = list(map(broadcast, tensors))
    elif op.name == "getitem" and getattr(op.args[0].target, "__name__", "").startswith(_REDUCTIONS):
        found = [(first, dim)]
    elif op.name == "gather" and op.args[1] % len(shape) != dim and _shape(first)[dim] == shape[dim]:
        found = [(node, dim) for node in tensors]
    elif op.name == "permute":
        found = [(first, op.args[1][dim] % len(shape))]
    elif op.name in _RESHAPES and not any(isinstance(arg, torch.dtype) for arg in op.args):
        sizes = _shape(first)
        starts = (at for at, size in enumerate(sizes) if size > 1 and math.prod(sizes[:at]) == math.prod(shape[:dim]))
        found = None if (start := next(starts, None)) is None else [(first, start)]
    elif op.name in _REDUCTIONS and (axes := compat.tree_leaves(op.args[1:2])) and all(type(a) is int for a in axes):
        rank = len(_shape(first))
        kept = [at for at in range(rank) if at not in [axis % rank for axis in axes]]
        at = dim if len(shape) == rank else kept[dim]
        found = [(first, at)] if at in kept else None
    elif op.name in ("mm", "addmm", "bmm"):
        *bias, left, right = tensors
        last = len(shape) - 1
        found = [*map(broadcast, bias), (left, None if dim == last else dim), (right, None if dim == last - 1 else dim)]
    is_consistent = found is not None and len(set(found)) == len(dict(found))  # as it is not in `x @ x`
    return found if is_consistent else None


def _shape(node: Any) -> list[int]:
    """Of an op with several results, that of the first. Empty for what is no tensor."""
    values = compat.tree_leaves(compat.graphs.example_value(node)) if isinstance(node, torch.fx.Node) else []
    return [compat.fakes.size_hint(size) for size in values[0].shape] if values and torch.is_tensor(values[0]) else []


def _narrowed(value: Any, dim: int, index: int, count: int) -> Any:
    return compat.tree_map_only(torch.Tensor, lambda tensor: tensor.chunk(count, dim)[index], value)

"""Change the sizes of a case: those of its inputs, and those among the arguments of its ops."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from reprokit.model.case import Case
from reprokit.model.elements import rearranged, similar_strides
from reprokit.model.graph import Graph, Node, map_leaves
from reprokit.model.tensors import Tensor

if TYPE_CHECKING:
    from reprokit.protocol.store import Store


@dataclass(frozen=True, order=True)
class Slot:
    """One size: a dimension of an input, or an integer among a node's arguments."""

    value: int
    owner: str
    index: int
    in_node: bool = False


def resized(case: Case, sizes: Mapping[Slot, int], store: Store, from_end: bool = False) -> Case:
    """Return the case with new sizes. With `from_end`, data keeps its last elements instead of its first."""

    def resize_tensor(label: str, tensor: Tensor) -> Tensor:
        shape = tuple(sizes.get(Slot(size, label, dim), size) for dim, size in enumerate(tensor.shape))
        if shape == tensor.shape:
            return tensor
        if tensor.storage:  # it must go on overlapping its fellows
            return replace(tensor, shape=shape)
        start = [old - new if from_end else 0 for old, new in zip(tensor.shape, shape, strict=True)]
        return rearranged(tensor, store, shape, similar_strides(tensor, shape), min(tensor.offset, 1), start)

    def resize_node(node: Node) -> Node:
        positions = itertools.count()

        def resize(value: Any) -> Any:
            index = next(positions)
            return sizes.get(Slot(value, node.name, index, True), value) if type(value) is int else value

        args, kwargs = map_leaves((node.args, node.kwargs), resize)
        return replace(node, args=args, kwargs=kwargs)

    case = case.map_tensors(resize_tensor)
    if isinstance(case.program, Graph):
        case = replace(case, program=replace(case.graph, nodes=tuple(map(resize_node, case.graph.nodes))))
    return case

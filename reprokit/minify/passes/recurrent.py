"""A pass for fused recurrent ops, whose many weights and sizes can only shrink together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from reprokit.minify.edit import Context, Edit
from reprokit.model.case import GATES, Case, recurrent_nodes
from reprokit.model.cut import keep
from reprokit.model.graph import Node, Ref, names_in
from reprokit.model.tensors import Random, Shape, Tensor, contiguous_strides

_MAX_NETWORKS = 4


@dataclass(frozen=True)
class _Network:
    layers: int
    directions: int
    biases: int  # 0 or 1
    hidden: int
    features: int
    steps: int
    batch: int


def shrink_networks(case: Case, context: Context) -> Iterator[Edit]:
    for node in recurrent_nodes(case)[:_MAX_NETWORKS]:
        alone = keep(case, {node.name}, context.probes) if len(case.graph.nodes) > 1 else case
        if alone and (network := _network(alone.graph.nodes[0], alone.tensors())):
            least = {"layers": 1, "directions": 1, "biases": 0}
            sizes = ("hidden", "features", "steps", "batch")
            changes = [{**least, **dict.fromkeys(sizes, size)} for size in (1, 2)] + [dict.fromkeys(sizes, 2)]
            if alone is case:
                changes += [{name: n} for name, n in least.items()] + [{name: n} for name in sizes for n in (1, 2, 8)]
            for change in changes:
                smaller = replace(network, **{name: min(n, getattr(network, name)) for name, n in change.items()})
                if smaller != network:
                    yield Edit((node.name, smaller), partial(_rebuilt, alone, alone.graph.nodes[0], network, smaller))


def _network(node: Node, tensors: dict[str, Tensor]) -> _Network | None:
    """Return the sizes of a fused recurrent op, or None if it has another form.

    The form is (input, state, weights, biases, layers, dropout, train, bidirectional, batch_first).
    """
    if not isinstance(node.args[3], bool):
        return None
    source, state, weights, biases, layers, _, _, bidirectional, batch_first = node.args
    if not all(name in tensors for name in node.operands) or len(set(weights)) != len(weights):
        return None
    shape, state_shape = tensors[source.name].shape, tensors[names_in(state)[0]].shape
    if len(shape) != 3 or len(weights) != layers * (1 + bidirectional) * (2 + 2 * biases):  # it has projections
        return None
    steps, batch = shape[1::-1] if batch_first else shape[:2]
    return _Network(layers, 1 + bidirectional, int(biases), state_shape[-1], shape[2], steps, batch)


def _rebuilt(case: Case, node: Node, old: _Network, new: _Network) -> Case:
    source, state, weights, *_, batch_first = node.args
    rows, each = GATES[node.op] * new.hidden, 2 + 2 * old.biases
    shapes: dict[str, Shape] = dict.fromkeys(names_in(state), (new.layers * new.directions, new.batch, new.hidden))
    shapes[source.name] = (*((new.batch, new.steps) if batch_first else (new.steps, new.batch)), new.features)
    kept: list[Ref] = []
    for layer in range(new.layers):
        width = new.hidden * new.directions if layer else new.features
        for direction in range(new.directions):
            group = weights[(layer * old.directions + direction) * each :][: 2 + 2 * new.biases]
            shapes |= zip(names_in(group), ((rows, width), (rows, new.hidden), (rows,), (rows,)), strict=False)
            kept += group

    def resized(name: str, tensor: Tensor) -> Tensor:
        if name not in shapes:
            return tensor
        plain = replace(tensor, data=Random(), planted=(), offset=0, storage=None)
        return replace(plain, shape=shapes[name], stride=contiguous_strides(shapes[name]))

    args = (source, state, kept, bool(new.biases), new.layers, *node.args[5:7], new.directions == 2, batch_first)
    return case.map_tensors(resized).with_graph(case.graph.with_node(replace(node, args=args)))

"""Choose the launches to compare. A kernel that many layers launch on the same shapes needs only a few."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from reprokit.worker.numerics.exact.frozen import FrozenGraph, Node, layout_of, wide_bytes

_LARGE_LAUNCH = 2**25  # bytes in float64


@dataclass(frozen=True)
class Choice:
    compared: list[list[Node]]  # each with the values that one op makes together
    readers: list[list[Node]]  # of those, by which a buffer that no kernel stores is told from a wrong one
    needed: set[Node]  # the buffers and inputs that it takes to evaluate them all


def choose(graph: FrozenGraph, known: Collection[Node], code: Mapping[Node, str]) -> Choice:
    """Of the `known` values that the same ops and code compute, take the middle one, and the ends if they are small."""

    def maker(node: Node) -> Node:
        op = graph.by_node[node]
        return op.args[0] if op.name == "getitem" else node

    groups = [list(nodes) for _, nodes in itertools.groupby(sorted(known, key=graph.position.__getitem__), maker)]
    regions = [graph.region(nodes, known) for nodes in groups]
    alike: dict[Hashable, list[int]] = {}
    for at, region in enumerate(regions):
        alike.setdefault((_form(region), *map(code.get, groups[at])), []).append(at)

    def sample(each: list[int]) -> list[int]:
        is_large = max(map(wide_bytes, (*groups[each[0]], *regions[each[0]].inputs))) > _LARGE_LAUNCH
        return [each[len(each) // 2], *(() if is_large else (each[0], each[-1]))]

    chosen = sorted({at for each in alike.values() for at in sample(each)})
    values = {node for at in chosen for node in groups[at]}
    reading = [at for at, region in enumerate(regions) if not values.isdisjoint(region.inputs)]
    needed = {node for at in (*chosen, *reading) for node in (*groups[at], *regions[at].inputs)}
    return Choice([groups[at] for at in chosen], [groups[at] for at in reading], needed)


def _form(region: FrozenGraph) -> str:
    position = region.position.__getitem__
    return repr(
        [(op.name, op.is_call and op.label, op.with_operands(position), layout_of(op.node)) for op in region.ops]
    )

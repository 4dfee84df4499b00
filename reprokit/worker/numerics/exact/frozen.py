"""An FX graph as it is at one moment. Passes edit graphs in place, and a real copy after each would cost seconds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_arg

from reprokit import compat

Node = Any  # torch.fx.Node. It stands for its value and holds its metadata, also once a pass has erased it.
_VIEWS = ("reshape", "getitem", "_unsafe_view")  # besides those whose schema says so
_RANDOM = ("inductor_rand", "philox")  # besides those whose tag says so


class Op(NamedTuple):
    node: Node
    kind: str  # as `Node.op`
    target: Any  # an attribute or a module is looked up already, and a subgraph is frozen
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """Return the bare name: `add` for `torch.add`, the method and `aten.add.Tensor`."""
        name = self.target if self.kind == "call_method" else getattr(self.target, "__name__", "")
        return name.split(".")[0] if self.is_call else ""

    @property
    def label(self) -> str:
        return (compat.operators.operator_path(self.target) or self.name).removeprefix("torch.ops.")

    def with_operands(self, describe: Callable[[Node], object]) -> object:
        return map_arg((self.args, self.kwargs), describe)

    @property
    def is_call(self) -> bool:
        return self.kind.startswith("call")

    @property
    def is_view(self) -> bool:
        return self.is_call and (getattr(self.target, "is_view", False) is True or self.name in _VIEWS)

    @property
    def is_random(self) -> bool:
        """Tell whether an ATen-level op draws random numbers."""
        if "attention" in self.name and compat.operators.is_overload(self.target):
            return bool(compat.operators.named_arguments(self.target, self.args, self.kwargs).get("dropout_p"))
        is_seeded = compat.randomness.draws(self)
        return self.is_call and (is_seeded or "rng_state" in self.name or self.name.startswith(_RANDOM))

    @property
    def written(self) -> list[Node]:
        """Return the operands that an ATen-level op changes in place."""
        if self.name == "triton_kernel_wrapper_mutation":
            return nodes_in(self.kwargs)
        if compat.operators.is_overload(self.target) and compat.operators.mutates_arguments(self.target):
            return nodes_in(compat.operators.written_arguments(self.target, self.args, self.kwargs))
        return []


def layout_of(node: Node) -> object:
    value = compat.graphs.example_value(node) if node else None
    return [getattr(value, name, None) for name in ("shape", "dtype")]


def wide_bytes(node: Node) -> int:
    """Return the size of a value in float64."""
    values = compat.tree_leaves(compat.graphs.example_value(node)) if node else ()
    return sum(
        8 * math.prod(map(compat.fakes.size_hint, t.shape)) for t in values if torch.is_tensor(t) and not t.is_nested
    )


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(value, found.append)
    return found


@dataclass(frozen=True, eq=False)
class FrozenGraph:
    ops: tuple[Op, ...]

    @staticmethod
    def of(module: Any) -> FrozenGraph:
        def target_of(node: Node) -> Any:
            if node.op not in ("get_attr", "call_module"):
                return node.target
            value = operator.attrgetter(node.target)(module)
            return FrozenGraph.of(value) if isinstance(value, torch.fx.GraphModule) else value

        return FrozenGraph(tuple(Op(n, n.op, target_of(n), n.args, n.kwargs) for n in module.graph.nodes))

    def is_same(self, other: Any) -> bool:
        """Tell whether no edit lies between the two. FX replaces a node's arguments whenever it changes one."""
        return (
            isinstance(other, FrozenGraph)
            and len(self.ops) == len(other.ops)
            and all(
                a.node is b.node
                and a.args is b.args
                and a.kwargs is b.kwargs
                and (a.target is b.target or (isinstance(a.target, FrozenGraph) and a.target.is_same(b.target)))
                for a, b in zip(self.ops, other.ops, strict=True)
            )
        )

    @cached_property
    def by_node(self) -> dict[Node, Op]:
        return {op.node: op for op in self.ops}

    @cached_property
    def position(self) -> dict[Node, int]:
        return {op.node: position for position, op in enumerate(self.ops)}

    @cached_property
    def inputs(self) -> list[Node]:
        return [op.node for op in self.ops if op.kind == "placeholder"]

    @cached_property
    def operands(self) -> dict[Node, list[Node]]:
        return {op.node: nodes_in((op.args, op.kwargs)) for op in self.ops}

    @cached_property
    def last_uses(self) -> dict[Node, list[Node]]:
        """Map each node to the values that nothing needs after it."""
        last = {operand: op.node for op in self.ops for operand in (op.node, *self.operands[op.node])}
        dying: dict[Node, list[Node]] = {}
        for value, user in last.items():
            dying.setdefault(user, []).append(value)
        return dying

    def users(self, node: Node) -> list[Op]:
        return [op for op in self.ops if op.is_call and node in self.operands[op.node]]

    @cached_property
    def owner(self) -> dict[Node, Node]:
        """Map each node to the one that made its memory."""
        owners: dict[Node, Node] = {}
        for op in self.ops:
            shared = self.operands[op.node] if op.is_view else op.written
            if op.name == "getitem" and not (maker := self.by_node[op.args[0]]).is_view:
                shared = maker.written[op.args[1] :] if maker.name.startswith("_foreach_") else []
            owners[op.node] = owners[shared[0]] if shared else op.node
        return owners

    @cached_property
    def writers(self) -> dict[Node, list[Node]]:
        """Map each owner of memory that is changed in place to the ops that change it."""
        found: dict[Node, list[Node]] = {}
        for op in self.ops:
            for operand in op.written:
                found.setdefault(self.owner[operand], []).append(op.node)
        return found

    def region(self, results: list[Node], known: Collection[Node]) -> FrozenGraph:
        """Return the graph that computes `results` from the nearest known values and inputs."""
        end = max(self.position[node] for node in results)
        inside, edge, waiting = set[Node](), set[Node](), list(results)
        while waiting:
            node = waiting.pop()
            if node in inside or node in edge:
                continue
            writers = self.writers.get(self.owner[node], ())
            waiting += [writer for writer in writers if self.position[writer] < end]
            if self.by_node[node].kind == "placeholder" or (node in known and node not in results and not writers):
                edge.add(node)
            else:
                inside.add(node)
                waiting += self.operands[node]
        inputs = [Op(node, "placeholder", node.name, (), {}) for node in self._in_order(edge)]
        body = [self.by_node[node] for node in self._in_order(inside)]
        return FrozenGraph((*inputs, *body, Op(None, "output", "output", (results,), {})))

    def _in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

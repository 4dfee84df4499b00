"""Passes for ops that hold graphs: cond, checkpoint, autograd.Function and flex_attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reprokit.core.case import Case
from reprokit.core.cut import prune
from reprokit.core.graph import Graph, Namer, Node, Ref, inlined, substitute
from reprokit.minify.edit import Context, Edit, ready


def _bodies(node: Node) -> list[tuple[Graph, Any, Any]]:
    """Return each way to inline the op: a subgraph, its arguments, and the values that replace the result."""
    if node.op == "cond" and len(node.subgraphs) == 2:
        return [(branch, node.args[3], branch.outputs) for branch in node.subgraphs]
    if node.op == "autograd_function_apply":
        return [(node.args[0], node.args[2:], node.args[0].outputs[0])]
    if node.op in ("checkpoint", "wrap"):
        return [(node.args[0], node.args[1:], node.args[0].outputs)]
    return []


def inline_subgraphs(case: Case, context: Context) -> Iterator[Edit]:
    if not isinstance(case.program, Graph):
        return
    for node in case.graph.nodes:
        bodies = _bodies(node) if node.subgraphs else []
        for number, (body, args, result) in enumerate(bodies):
            if len(args) == len(body.inputs):
                flat = prune(_inline(case.graph, node, body, args, result), {}, case.graph)
                what = "autograd.Function" if "autograd" in node.op else node.op
                yield Edit(
                    ("inline", node.name, number),
                    ready(case.with_graph(flat)),
                    what,
                    what if len(bodies) == 1 else None,
                )


def _inline(graph: Graph, call: Node, body: Graph, args: Any, result: Any) -> Graph:
    # The grad-mode switches in an autograd.Function's forward belong to the Function.
    own = tuple(node for node in body.nodes if not (node.op == "_set_grad_enabled" and "autograd" in call.op))
    steps, result = inlined(Graph(body.inputs, own, result), args, Namer([*graph.inputs, *graph.by_name]))
    outer: dict[str, Any] = {call.name: result}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node is call:
            nodes += steps
        elif node.target == "operator.getitem" and node.args[0] == Ref(call.name) and isinstance(result, (tuple, list)):
            outer[node.name] = result[node.args[1]]
        else:
            nodes.append(node.rewired(outer))
    outputs = [
        item for out in substitute(graph.outputs, outer) for item in (out if isinstance(out, (tuple, list)) else [out])
    ]
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))


def shrink_subgraphs(case: Case, context: Context) -> Iterator[Edit]:
    if isinstance(case.program, Graph):
        for key, graph in _smaller_inside(case.graph):
            yield Edit(key, ready(case.with_graph(prune(graph, {}, case.graph))))


def _smaller_inside(graph: Graph) -> Iterator[tuple[tuple[Any, ...], Graph]]:
    for node in graph.nodes:
        for position, body in enumerate(node.subgraphs):
            for key, smaller in (*_bypasses(body), *_smaller_inside(body)):
                swapped = node.map_args(lambda leaf, old=body, new=smaller: new if leaf is old else leaf)  # type: ignore[misc]
                yield (node.name, position, *key), graph.with_node(_without_unused_operands(swapped))


def _bypasses(body: Graph) -> Iterator[tuple[tuple[Any, ...], Graph]]:
    """Yield the subgraph without each node in turn.

    Its inputs are fixed by its op, so a node can only be replaced with one of its operands.
    """
    for node in reversed(body.nodes):
        for operand in node.operands[:2] if node.name in body.used else [""]:
            rewiring = {node.name: Ref(operand)}
            nodes = tuple(other.rewired(rewiring) for other in body.nodes if other is not node)
            yield (node.name, operand), prune(Graph(body.inputs, nodes, substitute(body.outputs, rewiring)), {}, body)


def _without_unused_operands(node: Node) -> Node:
    if node.op not in ("cond", "checkpoint"):
        return node
    used = [
        any(body.inputs[index] in body.used for body in node.subgraphs)
        for index in range(len(node.subgraphs[0].inputs))
    ]

    def chosen(items: Any) -> tuple[Any, ...]:
        return tuple(item for item, wanted in zip(items, used, strict=True) if wanted)

    bodies = [replace(body, inputs=chosen(body.inputs)) for body in node.subgraphs]
    args = (node.args[0], *bodies, chosen(node.args[3])) if node.op == "cond" else (*bodies, *chosen(node.args[1:]))
    return replace(node, args=args)

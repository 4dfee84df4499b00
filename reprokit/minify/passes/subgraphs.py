"""Passes for ops that hold graphs: cond, loops, checkpoint, autograd.Function and flex_attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from reprokit.minify.edit import Context, Edit, ready
from reprokit.model.case import Case
from reprokit.model.cut import prune
from reprokit.model.graph import Graph, Namer, Node, Ref, inlined, substitute


def _bodies(node: Node) -> list[tuple[Graph, Any, Any]]:
    """Return each way to inline the op: a subgraph, its arguments, and the values that replace the result."""
    if node.op == "cond" and len(node.subgraphs) == 2:
        return [(branch, node.args[3], branch.outputs) for branch in node.subgraphs]
    if node.op == "autograd_function_apply":
        return [(node.args[0], node.args[2:], node.args[0].outputs[0])]
    if node.op == "invoke_subgraph":
        return [(node.args[0], node.args[2:], node.args[0].outputs)]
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
    """Equal bodies, as those of a model's layers, shrink together and stay one function."""
    if not isinstance(case.program, Graph):
        return
    owners = {repr(body): (node, at, body) for node in case.graph.all_nodes() for at, body in enumerate(node.subgraphs)}
    for node, position, body in owners.values():
        for key, smaller in _bypasses(body):
            yield Edit((node.name, position, *key), partial(_with_body, case, body, smaller))


def _with_body(case: Case, old: Graph, new: Graph) -> Case:
    def swapped(node: Node) -> Node:
        if old not in node.subgraphs:
            return node
        return _without_unused_operands(node.map_args(lambda leaf: new if leaf == old else leaf))

    return case.with_graph(prune(case.graph.map_nodes(swapped), {}, case.graph))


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
    """Drop the operands that no subgraph reads. They are the last of each subgraph's inputs."""
    if node.op not in ("cond", "checkpoint", "scan", "while_loop", "map_impl"):
        return node
    operands = node.args[1:] if node.op == "checkpoint" else node.args[-1]
    first = len(node.subgraphs[0].inputs) - len(operands)
    used = [at for at in range(len(operands)) if any(body.inputs[first + at] in body.used for body in node.subgraphs)]

    def narrowed(leaf: Any) -> Any:
        if not isinstance(leaf, Graph):
            return leaf
        return replace(leaf, inputs=(*leaf.inputs[:first], *(leaf.inputs[first + at] for at in used)))

    args, kept = node.map_args(narrowed).args, tuple(operands[at] for at in used)
    return replace(node, args=(args[0], *kept) if node.op == "checkpoint" else (*args[:-1], kept))

"""Passes over the arguments of single ops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reprokit.minify.edit import Context, Edit, ready
from reprokit.model.case import Case
from reprokit.model.cut import prune
from reprokit.model.graph import Graph, Node, Ref, names_in
from reprokit.render.expressions import Expressions

MAX_OPS = 30  # in a larger graph, these many small queries would not pay
_RESHAPES = ("view", "reshape")
# Without these, an op warns or guesses, which no one would write.
_KEPT_KEYWORDS = ("device", "use_reentrant")
_GUESS_THEIR_DIM = ("softmax", "log_softmax", "softmin")


def _swapping(case: Case, node: Node) -> Case:
    return case.with_graph(prune(case.graph.with_node(node), {}, case.graph))


def _nodes(case: Case) -> list[Node]:
    graph = case.program
    if not isinstance(graph, Graph) or len(graph.nodes) > MAX_OPS:
        return []
    return [node for node in graph.nodes if not node.subgraphs and not node.op.startswith("_set_")]


def drop_arguments(case: Case, context: Context) -> Iterator[Edit]:
    """Leave arguments at their defaults."""
    for node in _nodes(case):
        if node.target.startswith("operator.") or node.target == "getattr":
            continue
        for key, value in node.kwargs.items():
            if key == "dim" and node.op in _GUESS_THEIR_DIM:
                continue
            if key not in _KEPT_KEYWORDS or (key == "device" and not case.uses_cuda):
                rest = {name: item for name, item in node.kwargs.items() if name != key}
                needs = f"{key}={_short(value)} in {node.op}"
                yield Edit((node.name, key), ready(_swapping(case, replace(node, kwargs=rest))), needs=needs)
        for count in range(1, len(node.args)) if node.op not in _GUESS_THEIR_DIM else ():
            yield Edit((node.name, "args", count), ready(_swapping(case, replace(node, args=node.args[:count]))))
        for position, arg in enumerate(node.args[2:-1], 2):
            if isinstance(arg, Ref):  # an optional tensor, such as a bias
                args = (*node.args[:position], None, *node.args[position + 1 :])
                yield Edit((node.name, "none", position), ready(_swapping(case, replace(node, args=args))))


def _short(value: Any) -> str:
    return "..." if names_in(value) else Expressions().value(value).replace("{", "(").replace("}", ")")


def shorten_lists(case: Case, context: Context) -> Iterator[Edit]:
    """Remove tensors from list arguments, such as that of cat."""
    for node in _nodes(case):
        for position, items in enumerate(node.args):
            if isinstance(items, (list, tuple)) and len(items) > 1 and all(isinstance(item, Ref) for item in items):
                half = len(items) // 2
                gaps = [(half, len(items)), (0, half)] if half > 1 else []
                gaps += [(i, i + 1) for i in reversed(range(len(items)))]
                for start, end in gaps:
                    args = (
                        *node.args[:position],
                        type(items)([*items[:start], *items[end:]]),
                        *node.args[position + 1 :],
                    )
                    needs = f"{len(items)} tensors in {node.op}" if end - start == 1 else None
                    key = (node.name, position, repr(items[start:end]), len(items))
                    yield Edit(key, ready(_swapping(case, replace(node, args=args))), needs=needs)


def infer_sizes(case: Case, context: Context) -> Iterator[Edit]:
    """Write -1 for the largest size of a view, so that it follows when the input shrinks."""
    for node in _nodes(case):
        packed = len(node.args) == 2 and isinstance(node.args[1], (list, tuple))
        sizes = list(node.args[1] if packed else node.args[1:])
        if node.op in _RESHAPES and sizes and all(type(size) is int and size > 0 for size in sizes) and max(sizes) > 2:
            sizes[sizes.index(max(sizes))] = -1
            args = (node.args[0], *([sizes] if packed else sizes))
            yield Edit((node.name, -1), ready(_swapping(case, replace(node, args=args))))

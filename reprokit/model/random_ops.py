"""Take the random numbers out of a graph, so that two devices can be compared on it."""

from __future__ import annotations

from dataclasses import replace

from reprokit.model.case import GATES, Case
from reprokit.model.cut import Recorder, closure, keep
from reprokit.model.graph import Node

# Where these ops take their probability of dropout. They compute much besides, which is worth comparing.
_DROPOUT = {
    "dropout": (1, "p"),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    **dict.fromkeys(GATES, (5, "dropout")),
}


def without_random_ops(case: Case, recorder: Recorder) -> Case:
    """Turn dropout off, and give the users of other random ops the values that those have here."""
    if not any(info.is_random for info in recorder.values(case).values()):
        return case
    case = case.with_graph(case.graph.map_nodes(_without_dropout))
    infos = recorder.values(case)
    steady = closure(case.graph, case.graph.by_name.keys() - {name for name in infos if infos[name].is_random}, infos)
    return case if len(steady) == len(case.graph.nodes) else keep(case, steady, recorder) or case


def _without_dropout(node: Node) -> Node:
    if node.op not in _DROPOUT:
        return node
    position, name = _DROPOUT[node.op]
    position += node.op in GATES and len(node.args) > 3 and not isinstance(node.args[3], bool)  # a packed sequence
    if position < len(node.args):
        return replace(node, args=(*node.args[:position], 0.0, *node.args[position + 1 :]))
    return replace(node, kwargs={**node.kwargs, name: 0.0}) if name in node.kwargs else node

"""Passes that remove nodes and outputs from a graph."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from reprokit.minify.chunks import chunks
from reprokit.minify.edit import Context, Edit, ready
from reprokit.model.case import Case
from reprokit.model.cut import bridges_over, closure, keep, mode_pairs, prune
from reprokit.model.graph import Build, Graph, Node, Ref, substitute

_NEARBY = 6  # ops around a suspect that are tried with it
_FEW = 6  # up to this many ops, removing them one by one takes the fewest queries


def _keeping(case: Case, context: Context, names: Collection[str], bridged: bool = False) -> Iterator[Edit]:
    graph, infos = case.graph, context.probes.values(case)
    kept = closure(graph, names, infos)
    bridges = bridges_over(graph, graph.by_name.keys() - kept, infos) if bridged and not case.launches_kernels else {}
    used = {name for node in graph.nodes if node.name in kept for name in node.operands}
    bridges = {name: stand_in for name, stand_in in bridges.items() if name in used}
    if 0 < len(kept) < len(graph.nodes):
        build = partial(keep, case, kept, context.probes, bridges)
        yield Edit((kept, bool(bridges)), build, keeps=kept, bridged=bool(bridges))


def follow_clues(case: Case, context: Context) -> Iterator[Edit]:
    """Keep only the nodes that the failure points to, before any search.

    Small candidates compile fastest, and a right guess saves many large ones.
    """
    if not isinstance(case.program, Graph) or context.sweep or not (failure := context.failure):
        return
    graph = case.graph
    order = [node.name for node in graph.nodes]

    def in_order(names: set[str]) -> list[str]:
        return [name for name in order if name in names]

    named = {order[failure.line]} if failure.line is not None and failure.line < len(order) else set()
    named = named or graph.by_name.keys() & context.blamed
    if failure.op and not named:
        named = set([node.name for node in graph.nodes if node.op == failure.op.rpartition(".")[2]][:_NEARBY])
    if named:
        yield from _keeping(case, context, named)
        yield from _keeping(case, context, in_order(graph.ancestors(named))[-_NEARBY:])
    if len(order) <= _FEW:
        return
    for side, index in re.findall(r"(args|outputs)\[(\d+)\]", failure.probe.expression if failure.probe else "")[:1]:
        if side == "args" and int(index) < len(graph.inputs):
            yield from _keeping(case, context, in_order(graph.descendants({graph.inputs[int(index)]}))[:_NEARBY])
        elif side == "outputs" and isinstance(output := graph.outputs[int(index)], Ref):
            makers = in_order(graph.ancestors({output.name}))
            if len(makers) <= len(order) // 2:
                yield from _keeping(case, context, makers)
    yield from _without_repeats(case, context)
    if named:
        yield from _keeping(case, context, graph.ancestors(named))


def _without_repeats(case: Case, context: Context) -> Iterator[Edit]:
    """Drop repeated layers. A bug is either in what is not repeated, or in the first repetition too."""
    infos = context.probes.values(case)
    kinds = {
        node.name: (node.target, _source_pattern(node), info.shape if (info := infos.get(node.name)) else None)
        for node in case.graph.nodes
    }
    counts = Counter(kinds.values())
    first_of_each = {kind: name for name, kind in reversed(kinds.items())}.values()
    if len(counts) <= len(kinds) * 2 // 3:
        yield from _keeping(case, context, [name for name, kind in kinds.items() if counts[kind] == 1])
        yield from _keeping(case, context, first_of_each)


def _source_pattern(node: Node) -> str | None:
    """Return the node's source line without numeric suffixes.

    A generated file has a line for each node, and those of repeated layers differ only in their numbers.
    """
    return re.sub(r"_\d+\b", "", node.location.code) if node.location else None


def cut_ranges(case: Case, context: Context) -> Iterator[Edit]:
    """Keep half of the nodes; failing that, remove runs of consecutive nodes."""
    if not isinstance(case.program, Graph):
        return
    order = [node.name for node in case.graph.nodes]
    count = len(order)
    if count <= (_FEW if context.sweep == 0 else 4 * _FEW):
        return
    half = (count + 1) // 2
    for start in (0, count - half, (count - half) // 2):
        yield from _keeping(case, context, order[start : start + half])
    for chunk in chunks("nodes", count, context.accepted, longest=count // 4, shortest=2):
        for edit in _keeping(case, context, chunk.removed_from(order), bridged=True):
            yield replace(edit, chunk=chunk)


def cut_single_nodes(case: Case, context: Context) -> Iterator[Edit]:
    """Take out one node: its users get its recorded value, or one of its operands."""
    if not isinstance(case.program, Graph):
        return
    graph, infos = case.graph, context.probes.values(case)
    everything = frozenset(graph.by_name)
    pairs = [{graph.nodes[start].name, graph.nodes[end].name} for start, end in mode_pairs(graph)]
    singles = [node for node in reversed(graph.nodes) if not any(node.name in pair for pair in pairs)]
    for pair in pairs:
        yield Edit(("cut", *sorted(pair)), partial(keep, case, everything - pair, context.probes))
    for node in singles:
        kept = everything - {node.name}
        yield Edit(("cut", node.name), partial(keep, case, kept, context.probes), keeps=kept)
    for node in singles if not case.launches_kernels else ():
        is_interior = any(node.name in user.operands for user in graph.nodes)
        tensors = [name for name in node.operands if name in infos and infos[name].shape is not None]
        same_form = bridges_over(graph, {node.name}, infos).get(node.name)
        # With a graph input in its place, the users would get nothing that a recorded value does not give them.
        for operand in sorted(tensors, key=lambda name: name != same_form)[: 2 if is_interior else 0]:
            if operand in graph.by_name or context.sweep or not (node.name in infos and infos[node.name].recordable):
                yield Edit(("bypass", node.name, operand), partial(_bypass, case, node.name, operand, context))


def _bypass(case: Case, name: str, operand: str, context: Context) -> Case:
    graph, rewiring = case.graph, {name: Ref(operand)}
    nodes = tuple(node.rewired(rewiring) for node in graph.nodes if node.name != name)
    bypassed = Graph(graph.inputs, nodes, substitute(graph.outputs, rewiring))
    return case.with_graph(prune(bypassed, context.probes.values(case), graph))


def drop_outputs(case: Case, context: Context) -> Iterator[Edit]:
    if not isinstance(case.program, Graph):
        return
    graph = case.graph

    def returning(outputs: tuple[object, ...]) -> Case | None:
        smaller = prune(replace(graph, outputs=outputs), context.probes.values(case), graph)
        return case.with_graph(smaller) if smaller.nodes or outputs else None

    outputs, probe = graph.outputs, context.failure and context.failure.probe
    seen_at = {int(index) for index in re.findall(r"outputs\[(\d+)\]", probe.expression)} if probe else set()
    if seen_at and len(seen_at) < len(outputs):
        wanted = tuple(outputs[index] for index in sorted(seen_at))
        yield Edit(("only", repr(wanted)), partial(returning, wanted))
    for index, output in enumerate(outputs):
        # The last output stays unless the failure is in the inputs: without it, the compiler sees only dead code.
        if len(outputs) > 1 or (probe and probe.expression.startswith("args") and not case.settings.backward):
            key = ("output", repr(output), outputs.count(output))
            yield Edit(key, partial(returning, outputs[:index] + outputs[index + 1 :]))


def inline_scalars(case: Case, context: Context) -> Iterator[Edit]:
    """Replace scalar inputs with constants, which read better."""
    if not isinstance(case.program, Graph):
        return
    graph = case.graph
    for index, name in enumerate(graph.inputs):
        value = case.calls[-1][index]
        is_receiver = any(node.target.startswith(".") and node.args[0] == Ref(name) for node in graph.nodes)
        if type(value) in (bool, int, float) and not is_receiver:
            nodes = tuple(node.rewired({name: value}) for node in graph.nodes)
            inlined = Graph(graph.inputs, nodes, substitute(graph.outputs, {name: value}))
            yield Edit(
                ("inline", name), ready(case.with_graph(inlined)), needs=f"{{{name}}} as an argument, not a constant"
            )


def inline_sizes(case: Case, context: Context) -> Iterator[Edit]:
    """Replace `x.size(0)` and the like with constants. A printed graph reads its symbols from its inputs that way."""
    if not isinstance(case.program, Graph):
        return
    graph, tensors = case.graph, case.tensors()

    def inlined(value: Any) -> Any:
        if isinstance(value, Build) and value.callee == ".size" and value.args[0].name in tensors:
            return tensors[value.args[0].name].shape[value.args[1]]
        if isinstance(value, dict):
            return {key: inlined(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*inlined((value.start, value.stop, value.step)))
        return type(value)(map(inlined, value)) if isinstance(value, tuple | list) else value

    nodes = tuple(replace(node, args=inlined(node.args), kwargs=inlined(node.kwargs)) for node in graph.nodes)
    yield Edit("inline sizes", ready(case.with_graph(Graph(graph.inputs, nodes, inlined(graph.outputs)))))

"""Keep some nodes of a graph, and make a valid case of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol

from reprokit.model.case import Case
from reprokit.model.graph import IN_PLACE, LAUNCH, Graph, Namer, Node, Ref, name_of_value, names_in, substitute
from reprokit.model.observation import ValueInfo
from reprokit.model.tensors import Tensor

_CLOSED_BY = {
    "_enter_autocast": "_exit_autocast",
    "_enter_inference_mode": "_exit_inference_mode",
    "_enter_dual_level": "_exit_dual_level",
    "_saved_tensors_hooks_disable": "_saved_tensors_hooks_enable",
    **{f"_{name}_increment_nesting": f"_{name}_decrement_nesting" for name in ("vmap", "grad", "jvp")},
    # These switch a mode and then switch it back.
    **{name: name for name in ("_set_grad_enabled", "_set_fwd_grad_enabled", "set_inplace_requires_grad_allowed")},
    **{name: name for name in ("_sdpa_kernel", "_set_deterministic_algorithms")},
}
_UNKNOWN = ValueInfo(recordable=False)

Infos = Mapping[str, ValueInfo]


class Recorder(Protocol):
    def values(self, case: Case) -> Mapping[str, ValueInfo]: ...

    def record(self, case: Case, wanted: dict[str, int]) -> list[dict[str, Any]] | None:
        """Return, for each call, each wanted value as it is before the given line."""


def mode_pairs(graph: Graph) -> list[tuple[int, int]]:
    """Return the positions of nodes that switch a mode on and off again."""
    pairs = []
    waiting: dict[str, list[int]] = {}
    for position, node in enumerate(graph.nodes):
        if waiting.get(node.op):
            pairs.append((waiting[node.op].pop(), position))
        elif node.op in _CLOSED_BY:
            waiting.setdefault(_CLOSED_BY[node.op], []).append(position)
    return pairs


def mutates(node: Node, infos: Infos) -> bool:
    by_name = (node.op.endswith("_") and not node.target.startswith("operator.")) or node.op == "setitem"
    by_name |= node.op == LAUNCH
    return by_name or node.target in IN_PLACE or "out" in node.kwargs or infos.get(node.name, _UNKNOWN).mutates


def prune(graph: Graph, infos: Infos, before: Graph) -> Graph:
    """Drop what an edit has left unused. What was never used is there for its effect, as are mutations."""
    live, nodes = set(names_in(graph.outputs)), []
    for node in reversed(graph.nodes):
        if node.name in live or node.name not in before.used or mutates(node, infos) or node.op in _CLOSED_BY:
            nodes.append(node)
            live.update(node.operands)
    return replace(graph, nodes=tuple(reversed(nodes)))


def closure(graph: Graph, names: Collection[str], infos: Infos) -> frozenset[str]:
    """Add to these nodes their waits, their mode switches, and the producers of operands that cannot be recorded."""
    kept, pairs = set(names) & graph.by_name.keys(), mode_pairs(graph)
    while True:
        size = len(kept)
        for node in reversed(graph.nodes):
            if node.name in kept:
                kept.update(n for n in node.operands if n in graph.by_name and not infos.get(n, _UNKNOWN).recordable)
        kept.update(*(graph.waits[name] for name in kept & graph.waits.keys()))
        for start, end in pairs:
            if any(node.name in kept for node in graph.nodes[start : end + 1]):
                kept.update((graph.nodes[start].name, graph.nodes[end].name))
        if len(kept) == size:
            return frozenset(kept)


def keep(case: Case, kept: Collection[str], probes: Recorder, bridges: Mapping[str, str] | None = None) -> Case | None:
    """Return the case with only the kept nodes.

    Values from dropped nodes become recorded inputs, unless `bridges` names a stand-in for them.
    """
    graph, infos = case.graph, probes.values(case)
    rewiring = {name: Ref(stand_in) for name, stand_in in (bridges or {}).items()}
    wanted: dict[str, int] = {}
    nodes = []
    for line, node in enumerate(graph.nodes):
        if node.name in kept:
            nodes.append(node.rewired(rewiring))
            for name in nodes[-1].operands:
                if name in graph.by_name and name not in kept:
                    wanted.setdefault(name, line)
    if not nodes or not all(infos.get(name, _UNKNOWN).recordable for name in wanted):
        return None
    recorded = probes.record(case, wanted) if wanted else [{} for _ in case.calls]
    if recorded is None:
        return None
    namer = Namer([*graph.inputs, *graph.by_name])
    renamed = {name: Ref(namer.fresh("x" if infos[name].shape is not None else "n")) for name in wanted}
    mutated = mutated_values(nodes, infos)

    def as_input(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dynamic_dims = () if case.settings.dynamic else graph.by_name[name].dynamic_dims
        return replace(value, leaf=not (value.requires_grad and name in mutated), dynamic_dims=dynamic_dims)

    inputs = (*graph.inputs, *(ref.name for ref in renamed.values()))
    outputs = _outputs(graph, nodes, rewiring, infos)
    smaller = Graph(inputs, tuple(node.rewired(renamed) for node in nodes), outputs)
    shown = {ref.name: name_of_value(graph.by_name[name]) for name, ref in renamed.items()}
    return replace(case, names=case.names | shown).with_graph(
        smaller, [{renamed[n].name: as_input(n, v) for n, v in values.items()} for values in recorded]
    )


def _outputs(graph: Graph, nodes: list[Node], rewiring: dict[str, Ref], infos: Infos) -> tuple[Any, ...]:
    """Return the old outputs that remain, duplicates included, and the kept values that dropped nodes used."""
    kept = {node.name for node in nodes}
    outputs = [out for out in substitute(graph.outputs, rewiring) if isinstance(out, Ref) and out.name in kept]
    used_inside = {name for node in nodes for name in node.operands}
    used_outside = {name for node in graph.nodes if node.name not in kept for name in node.operands}
    stand_ins = {ref.name for ref in rewiring.values()}
    for node in nodes:
        info, ref = infos.get(node.name, _UNKNOWN), Ref(node.name)
        is_value = info.recordable or (info.holds_tensors and info.shape is None and node.op not in _CLOSED_BY)
        passed_on = node.name in stand_ins and node.name in used_inside
        # A size that kept nodes also use would only make one more output to drop.
        is_helper = info.shape is None and node.name in used_inside
        if node.name in used_outside and ref not in outputs and is_value and not (passed_on or is_helper):
            outputs.append(ref)
    return tuple(outputs)


def mutated_values(nodes: list[Node], infos: Infos) -> set[str]:
    """Return the values that these nodes mutate, directly or through a view."""
    changed: set[str] = set()
    for node in reversed(nodes):
        if mutates(node, infos) or (node.name in changed and infos.get(node.name, _UNKNOWN).is_view):
            any_operand = node.target.startswith("torch.ops.") or node.op == LAUNCH
            changed.update(node.operands if any_operand else node.operands[:1])
    return changed


def bridges_over(graph: Graph, dropped: Collection[str], infos: Infos) -> dict[str, str]:
    """Map each dropped value to its nearest surviving ancestor of the same shape and dtype."""

    def form(name: str) -> tuple[Any, Any]:
        info = infos.get(name, _UNKNOWN)
        return info.shape, info.dtype

    order = {name: position for position, name in enumerate([*graph.inputs, *graph.by_name])}
    sources: dict[str, dict[tuple[Any, Any], str]] = {}  # by form, the latest surviving ancestor
    bridges = {}
    for node in graph.nodes:
        if node.name in dropped:
            found = [item for name in node.operands for item in sources.get(name, {form(name): name}).items()]
            sources[node.name] = dict(sorted(found, key=lambda item: order[item[1]]))
            if form(node.name)[0] is not None and form(node.name) in sources[node.name]:
                bridges[node.name] = sources[node.name][form(node.name)]
    return bridges

"""Find which sizes of a case must change together. It runs eager to do so, and so works for any op."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from reprokit.minify.edit import Probes
from reprokit.model.case import Case, recurrent_nodes
from reprokit.model.elements import similar_strides
from reprokit.model.graph import Graph, Node, leaves
from reprokit.model.resize import Slot, resized
from reprokit.model.tensors import Filled, Tensor, contiguous_strides

# Ops with sizes among their arguments, and the positional arguments of theirs that are something else.
_SIZED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        """view reshape _unsafe_view expand broadcast_to repeat tile as_strided getitem pad layer_norm rms_norm
        native_layer_norm group_norm arange iota eye zeros ones empty empty_strided rand randn randint randperm
        new_zeros new_ones new_empty one_hot interpolate adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        adaptive_max_pool1d adaptive_max_pool2d resize_""".split(),  # noqa: SIM905
        (),
    ),
    **dict.fromkeys(("unflatten", "narrow", "slice", "select", "full"), (1,)),
    **dict.fromkeys(("split", "split_with_sizes", "topk", "new_full", "setitem", "constant_pad_nd"), (2,)),
    "linspace": (0, 1),
    "slice_scatter": (2,),
}
_SIZE_KEYWORDS = ("size", "shape", "sizes", "output_size", "normalized_shape", "n", "k", "end", "steps", "num_classes")
_MAX_PROBES = 40


def _size_arguments(node: Node) -> list[bool]:
    """Return, for each leaf of the node's arguments, whether it is a size."""
    picks_result = node.op == "getitem" and type(node.args[1]) is int
    skipped = _SIZED.get(node.op) if not picks_result else None
    flags = [
        skipped is not None and position not in skipped for position, arg in enumerate(node.args) for _ in leaves(arg)
    ]
    return flags + [key in _SIZE_KEYWORDS for key, value in node.kwargs.items() for _ in leaves(value)]


def slots_of(case: Case) -> list[Slot]:
    found = {Slot(size, label, dim) for label, t in case.all_tensors() for dim, size in enumerate(t.shape) if size > 1}
    for node in case.graph.nodes if isinstance(case.program, Graph) else ():
        values = zip(leaves((node.args, node.kwargs)), _size_arguments(node), strict=True)
        found |= {
            Slot(v, node.name, i, True) for i, (v, is_size) in enumerate(values) if is_size and type(v) is int and v > 1
        }
    # A fused recurrent op does not check its sizes, and reads out of bounds. It has a pass of its own.
    unchecked = {name for node in recurrent_nodes(case) for name in node.operands}
    return sorted(slot for slot in found if slot.owner not in unchecked)


class Ties:
    """Finds groups of tied sizes. It scales sizes by two and never to 1, where broadcasting would hide a tie."""

    def __init__(self, case: Case, probes: Probes) -> None:
        self.probes, self.slots = probes, slots_of(case)

        def blank(_: str, tensor: Tensor) -> Tensor:
            plain = replace(tensor, data=Filled(0.5 if tensor.floating else 0), planted=(), storage=None, offset=0)
            return replace(
                plain,
                stride=similar_strides(tensor, tensor.shape)
                if tensor.extent == tensor.numel
                else contiguous_strides(tensor.shape),
            )

        self._skeleton = case.map_tensors(blank).with_settings(backward=False, no_gradient=())

    def groups(self) -> Iterator[tuple[Slot, ...]]:
        """Yield each group of tied sizes, with its smallest size first. The others are multiples of that one."""
        grouped: set[Slot] = set()
        usual_failure = self.probes.failing_line(self._skeleton)
        for seed in self.slots:
            if seed not in grouped:
                self._budget, self._usual_failure = _MAX_PROBES, usual_failure
                # If nothing is found, eager will refuse the candidate at little cost.
                group = self._complete((seed,)) or (
                    seed,
                    *(s for s in self.slots if s.value == seed.value and s != seed),
                )
                grouped.update(group)
                yield group

    def _failing_line(self, group: tuple[Slot, ...]) -> int | None:
        self._budget -= 1
        halve = group[0].value % 2 == 0 and group[0].value > 16
        sizes = {slot: slot.value // 2 if halve else slot.value * 2 for slot in group}
        line = self.probes.failing_line(resized(self._skeleton, sizes, self.probes.store))
        return None if line == self._usual_failure else line

    def _complete(self, group: tuple[Slot, ...]) -> tuple[Slot, ...] | None:
        """Add the fewest sizes that get eager past the op at which it now fails."""
        line = self._failing_line(group)
        if line is None:
            return group
        related = [s for s in self.slots if s not in group and s.value % group[0].value == 0 and self._feeds(s, line)]
        equal = tuple(slot for slot in related if slot.value == group[0].value)
        singles = [(slot,) for slot in related[:12]]
        for extra in dict.fromkeys(
            [*singles, *itertools.islice(itertools.combinations(related, 2), 12), equal, tuple(related)]
        ):
            if extra and (self._budget > 0 or len(extra) > 2):
                further = self._failing_line(group + extra)
                if (further is None or further > line) and (whole := self._complete(group + extra)):
                    return whole
        return None

    def _feeds(self, slot: Slot, line: int) -> bool:
        graph = self._skeleton.program
        if not isinstance(graph, Graph) or line >= len(graph.nodes):
            return True
        return slot.owner.partition("[")[0] in graph.ancestors({graph.nodes[line].name})

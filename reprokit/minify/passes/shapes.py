"""Passes that shrink sizes and drop dimensions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from reprokit.minify.edit import Context, Edit
from reprokit.minify.passes.arguments import MAX_OPS
from reprokit.minify.passes.ties import Ties, slots_of
from reprokit.model.case import Case
from reprokit.model.graph import Graph, Node
from reprokit.model.resize import Slot, resized
from reprokit.model.tensors import Filled, Literal, Random, Recorded, Tensor

_TOPIC = "sizes"
_TAKE_DIMS = """sum mean prod var std amax amin max min argmax argmin cumsum cumprod softmax log_softmax logsumexp
    transpose squeeze unsqueeze flatten size cat stack any all sort flip""".split()  # noqa: SIM905


def shrink_everything(case: Case, context: Context) -> Iterator[Edit]:
    """Shrink all sizes at once to 1, then to 2. Most bugs need no particular size, and then one query is enough."""
    slots = slots_of(case)
    for size in (1, 2):
        sizes = {slot: size for slot in slots if slot.value > size}
        if sizes:
            yield Edit(("all sizes", size), partial(_first_valid, case, sizes, context), _TOPIC if size == 1 else None)
            if _has_data(case):
                yield Edit(("all sizes from the end", size), partial(_first_valid, case, sizes, context, True))


def shrink_sizes(case: Case, context: Context) -> Iterator[Edit]:
    """Shrink each group of tied sizes to the smallest that still fails."""
    if case.program.ops > MAX_OPS:
        return
    for group in Ties(case, context.probes).groups():
        name = tuple(sorted((slot.owner, slot.index) for slot in group))
        unit = group[0].value
        for from_end in (False, True)[: 1 + _has_data(case, group)]:
            passed = [
                key[3] for key in context.rejected if isinstance(key, tuple) and key[:3] == ("size", name, from_end)
            ]
            for size in _search_path(max((size for size in passed if size < unit), default=0), unit, context.sweep):
                sizes = {slot: slot.value // unit * size for slot in group}
                build = partial(_first_valid, case, sizes, context, from_end)
                if size in (1, 2, unit - 1) or build():
                    yield Edit(
                        ("size", name, from_end, size),
                        build,
                        needs=_threshold(case, group) if size == unit - 1 else None,
                    )
        for divisor in (8, 4, 2) if unit > 4 else ():
            sizes = {slot: slot.value // divisor for slot in group}
            if unit % divisor == 0 and not context.probes.behaves_as_before(_one_less(case, group, context)):
                yield Edit(("divide", name, unit, divisor), partial(_first_valid, case, sizes, context))


def _one_less(case: Case, group: tuple[Slot, ...], context: Context) -> Case:
    """Return the case with the group's size reduced by one.

    If eager refuses that, the size must be a multiple of something, and a binary search would stall.
    """
    unit = group[0].value
    return resized(case, {slot: slot.value // unit * (unit - 1) for slot in group}, context.probes.store)


def _search_path(low: int, high: int, sweep: int) -> Iterator[int]:
    """Yield the sizes that a binary search between `low` and `high` tries for as long as each one passes."""
    if sweep and low == 0:  # the first sweep has searched; it remains to prove the threshold
        yield from dict.fromkeys((1, high - 1))
        return
    for small in (1, 2):
        if low < small < high:
            yield (low := small)
    while high - low > 1:
        # Far apart, the geometric mean gets to a small threshold in fewer and cheaper steps.
        low = max(round((low * high) ** 0.5), low + 1) if high > 4 * low else (low + high) // 2
        yield low


def _threshold(case: Case, group: tuple[Slot, ...]) -> str:
    slot = min(group, key=lambda slot: (slot.value, slot.in_node))
    tensor = None if slot.in_node else case.tensors().get(slot.owner)
    if tensor is None:
        where = (
            f"size {slot.value} in {case.graph.by_name[slot.owner].op}"
            if slot.in_node
            else f"size {slot.value} in {{{slot.owner}}}"
        )
    elif tensor.numel == slot.value:
        where = f"{slot.value} elements in {{{slot.owner}}}"
    else:
        where = f"{{{slot.owner}}}.size({slot.index}) = {slot.value}"
    return f"{where} (passes at {slot.value - 1})"


def _has_data(case: Case, group: tuple[Slot, ...] | None = None) -> bool:
    owners = group and {slot.owner for slot in group}
    return any(
        isinstance(t.data, Recorded | Literal) and (not owners or label in owners) for label, t in case.all_tensors()
    )


def _first_valid(case: Case, sizes: dict[Slot, int], context: Context, from_end: bool = False) -> Case | None:
    """Return the resized case, with its indices clamped if eager refuses it otherwise. Return None if neither runs."""
    smaller = resized(case, sizes, context.probes.store, from_end)
    if not any(not tensor.floating and tensor.dtype != "bool" for _, tensor in case.all_tensors()):
        return smaller if context.probes.behaves_as_before(smaller) else None
    clamped = smaller.map_tensors(lambda _, tensor: _clamped(tensor, min(sizes.values())))
    return next(filter(context.probes.behaves_as_before, (smaller, clamped)), None)


def _clamped(tensor: Tensor, limit: int) -> Tensor:
    data = tensor.data
    if tensor.floating or tensor.dtype == "bool":
        return tensor
    if isinstance(data, Literal):
        data = Literal(tuple(max(min(int(value.real), limit - 1), -limit) for value in data.values))
    elif not isinstance(data, Filled) or abs(data.value) >= limit:
        data = Random(0, limit) if limit > 1 else Filled(0)
    return replace(tensor, data=data)


def drop_dimensions(case: Case, context: Context) -> Iterator[Edit]:
    """Take out dimensions that are 1 in every tensor, counted from the end as broadcasting does."""
    if case.program.ops > MAX_OPS:
        return
    shapes = {label: tensor.shape for label, tensor in case.all_tensors()}
    rank = max(map(len, shapes.values()), default=0)
    trivial = [
        back for back in range(rank, 0, -1) if all(shape[-back] == 1 for shape in shapes.values() if len(shape) >= back)
    ]
    for chosen in dict.fromkeys([tuple(trivial[: rank - 1]), *((back,) for back in trivial)]):
        # Vectors stay vectors.
        dims = {
            label: tuple(len(s) - back for back in chosen if len(s) >= back)[: len(s) - 1]
            for label, s in shapes.items()
        }
        yield Edit(("dimensions", chosen, rank), partial(_without_dims, case, dims, context))


def _without_dims(case: Case, dims: dict[str, tuple[int, ...]], context: Context) -> Case | None:
    def squeeze(label: str, tensor: Tensor) -> Tensor:
        kept = [dim for dim, size in enumerate(tensor.shape) if dim not in dims.get(label, ()) or size != 1]

        def chosen(items: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(items[dim] for dim in kept)

        dynamic = tuple(kept.index(dim) for dim in tensor.dynamic_dims if dim in kept)
        marks = [mark for mark in tensor.marks if mark.dim is None or mark.dim in kept]
        tensor = replace(tensor, marks=tuple(replace(m, dim=m.dim and kept.index(m.dim)) for m in marks))
        planted = tuple((chosen(index), value) for index, value in tensor.planted)
        return replace(
            tensor, shape=chosen(tensor.shape), stride=chosen(tensor.stride), planted=planted, dynamic_dims=dynamic
        )

    if not any(dims.values()):
        return None
    squeezed = case.map_tensors(squeeze)
    candidates = [squeezed]
    if isinstance(case.program, Graph):
        nodes = tuple(_renumbered(node, max(dims.values(), key=len)) for node in case.graph.nodes)
        candidates.insert(0, replace(squeezed, program=replace(case.graph, nodes=nodes)))
    return next(filter(context.probes.behaves_as_before, candidates), None)


def _renumbered(node: Node, dropped: tuple[int, ...]) -> Node:
    """Keep the node's dimension arguments pointing at the same dimensions."""

    def renumber(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(renumber, value))
        return value - sum(dim < value for dim in dropped) if type(value) is int else value

    args = renumber(node.args) if node.op in _TAKE_DIMS else node.args
    return replace(
        node, args=args, kwargs={k: renumber(v) if k in ("dim", "dims") else v for k, v in node.kwargs.items()}
    )

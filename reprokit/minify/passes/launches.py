"""A pass that shrinks a case with the user's own Triton kernels: its sizes, their arguments and their grids."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from reprokit.minify.edit import Context, Edit
from reprokit.minify.passes.ties import slots_of
from reprokit.model.case import Case
from reprokit.model.graph import LAUNCH, Node, map_leaves
from reprokit.model.resize import Slot, resized
from reprokit.model.tensors import itemsize

_BLOCKS = tuple(2**power for power in range(13))


def shrink_launches(case: Case, context: Context) -> Iterator[Edit]:
    """Shrink each size, wherever it occurs."""
    if not case.launches_kernels:
        return
    sizes = sorted({slot.value for slot in slots_of(case) if not slot.in_node}, reverse=True)
    for size in sizes:
        for smaller in dict.fromkeys(n for n in (1, 2, size // 8, size // 2, size - 1) if 0 < n < size):
            needs = f"size {size} (passes at {smaller})" if smaller == size - 1 else None
            yield Edit(("launch", size, smaller), partial(_valid, case, size, smaller, context), needs=needs)


def _valid(case: Case, size: int, smaller: int, context: Context) -> Case | None:
    """Return the first guess at the kernel's new arguments with which it keeps within its tensors."""
    slots: dict[Slot, int] = {slot: smaller for slot in slots_of(case) if slot.value == size}
    shrunk = resized(case, slots, context.probes.store)
    changes = _changed_numbers(case, shrunk)
    reach = 4 * max(tensor.stored * itemsize(tensor.dtype) for _, tensor in case.all_tensors())
    # A stride can equal the size by chance.
    guesses = (changes, {size: smaller}, {old: new for old, new in changes.items() if old != size})
    for guess in {repr(guess): guess for guess in guesses}.values():
        candidate = replace(shrunk, program=shrunk.graph.map_nodes(partial(relaunched, changes=guess)))
        if context.probes.launches_are_valid(candidate, reach) and context.probes.behaves_as_before(candidate):
            return candidate
    return None


def _changed_numbers(before: Case, after: Case) -> dict[int, int]:
    """Map the sizes, strides and element counts of the inputs to their new values."""
    changes: dict[int, int] = {}
    for old, new in zip(before.tensors().values(), after.tensors().values(), strict=True):
        pairs = zip((*old.shape, old.numel, *old.stride), (*new.shape, new.numel, *new.stride), strict=True)
        changes = {a: b for a, b in pairs if a != b and a > 1} | changes
    return changes


def relaunched(node: Node, changes: dict[int, int]) -> Node:
    """Return a launch for the changed sizes. Block sizes, which are written in capitals, stay."""
    if node.op != LAUNCH:
        return node
    is_fixed = {name for name in node.kwargs if (name.isupper() and len(name) > 1) or name.startswith("num_")}
    blocks = [value for name, value in node.kwargs.items() if name in is_fixed and type(value) is int and value > 1]

    def programs(count: Any) -> Any:
        ways = ((old, new, block) for block in (1, *blocks, *_BLOCKS) for old, new in changes.items())
        fitting = (-(-new // block) for old, new, block in ways if type(count) is int and -(-old // block) == count)
        return next(fitting, count)

    kwargs = {
        name: changes.get(value, value) if type(value) is int and name not in is_fixed else value
        for name, value in node.kwargs.items()
    }
    return replace(node, args=map_leaves(node.args, programs), kwargs=kwargs)

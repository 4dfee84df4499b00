"""Guards that a fake implementation puts on symbolic sizes although the real op has no use for them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from reprokit import compat
from reprokit.fake.mismatches import Side

_LARGEST_SIZE, _MOST_ELEMENTS = 4096, 2**24


def needless_guard(func: Any, real: Side, fake: Side, guards: list[Any]) -> tuple[str, str, str] | None:
    """Specialises or guards, a message, and the guard. The real op must take a size that the guard excludes."""
    pairs = [
        (a, b) for a, b in zip(*map(compat.tree_leaves, (real.args, fake.args)), strict=True) if torch.is_tensor(a)
    ]
    sizes: dict[Any, int] = {}
    names: dict[Any, str] = {}
    for index, (tensor, copy) in enumerate(pairs):
        for dim, size in enumerate(copy.shape):
            if (symbol := compat.original_symbol(size)) is not None and symbol.is_Symbol:
                sizes[symbol] = tensor.shape[dim]
                names.setdefault(symbol, f"input {index}.size({dim})")
    results = [leaf for leaf in compat.tree_leaves(fake.outputs) if torch.is_tensor(leaf)]
    for guard in (guard for guard in guards if guard.free_symbols <= sizes.keys()):
        specialises = guard.is_Equality and len(guard.free_symbols) == 1 and guard.lhs.is_Symbol
        tried = ((other, _real_shapes(func, real, pairs, other)) for other in _sizes_against(guard, sizes))
        taken = [(other, shapes) for other, shapes in tried if shapes is not None and len(shapes) == len(results)]
        # A guard is needed where the result's shape follows another rule beyond it.
        same_rule = all(shapes == [[_at(size, other) for size in r.shape] for r in results] for other, shapes in taken)
        example = next((other for other, _ in taken if min(other.values()) > 1), None)  # 0 and 1 are always special
        if example and (specialises or same_rule):
            condition = _in_words(f"{guard.lhs} == {guard.rhs}" if specialises else str(guard), names)
            changed = ", ".join(f"{names[symbol]} = {n}" for symbol, n in example.items() if n != sizes[symbol])
            verb = "specialises" if specialises else "guards"
            return (
                verb,
                f"its fake {verb} on {condition}, though the real op also takes {changed}",
                re.sub(r"s\d+", "s", str(guard)),
            )
    return None


def _in_words(text: str, names: dict[Any, str]) -> str:
    by_text = {str(symbol): name for symbol, name in names.items()}
    return re.sub(r"\w+", lambda word: by_text.get(word[0], word[0]), text)


def _sizes_against(guard: Any, sizes: dict[Any, int]) -> Iterator[dict[Any, int]]:
    bounds = [abs(int(number)) for number in guard.atoms() if number.is_Integer]
    for symbol in sorted(guard.free_symbols, key=str):
        size = sizes[symbol]
        nearby = [size + 1, 2 * size, size - 1, 1, *(bound + step for bound in bounds for step in (1, 0, -1))]
        for other in dict.fromkeys(value for value in nearby if 1 <= value <= _LARGEST_SIZE):
            with contextlib.suppress(TypeError, ZeroDivisionError):
                if not guard.subs({**sizes, symbol: other}):
                    yield {**sizes, symbol: other}


def _at(size: Any, sizes: dict[Any, int]) -> Any:
    expression = compat.original_symbol(size)
    return size if expression is None else expression.subs(sizes)


def _real_shapes(func: Any, real: Side, pairs: list[Any], sizes: dict[Any, int]) -> list[list[int]] | None:
    shapes = {id(tensor): [int(_at(size, sizes)) for size in copy.shape] for tensor, copy in pairs}
    if any(torch.Size(shape).numel() > _MOST_ELEMENTS for shape in shapes.values()):
        return None

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_full(shapes[id(tensor)], int(tensor.is_floating_point()))

    args, kwargs = compat.tree_map_only(torch.Tensor, resized, real.args)
    try:
        return [list(leaf.shape) for leaf in compat.tree_leaves(func(*args, **kwargs)) if torch.is_tensor(leaf)]
    except Exception:
        return None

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


def needless_guard(func: Any, real: Side, fake: Side, guards: list[Any]) -> tuple[str, str] | None:
    """Whether it specialises or guards, and how. The real op must accept a size that the guard excludes."""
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
        for other in _sizes_against(guard, sizes):
            shapes = _real_shapes(func, real, pairs, other)
            if shapes is None or len(shapes) != len(results):
                continue
            # A guard is needed where the result's shape follows another rule beyond it.
            if specialises or shapes == [[_at(size, other) for size in result.shape] for result in results]:
                condition = re.sub(r"\bs\d+\b", lambda m: {str(s): n for s, n in names.items()}[m[0]], str(guard))
                changed = ", ".join(f"{names[s]} = {n}" for s, n in other.items() if n != sizes[s])
                verb = "specialises" if specialises else "guards"
                return verb, f"its fake {verb} on {condition}, though the real op also takes {changed}"
    return None


def _sizes_against(guard: Any, sizes: dict[Any, int]) -> Iterator[dict[Any, int]]:
    bounds = [abs(int(number)) for number in guard.atoms() if number.is_Integer]
    for symbol in sorted(guard.free_symbols, key=str):
        size = sizes[symbol]
        nearby = [size + 1, 2 * size, size - 1, *(bound + step for bound in bounds for step in (1, 0, -1))]
        for other in dict.fromkeys(value for value in nearby if 2 <= value <= _LARGEST_SIZE):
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

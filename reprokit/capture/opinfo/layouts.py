"""Copy a sample into other memory layouts, where most fake-tensor bugs hide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.opinfo.operators import Sample
from reprokit.recorder.values.snapshot import copy_with_layout, unsupported_kind


def _in_order(tensor: torch.Tensor, outermost_first: list[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, outermost_first, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    order = list(range(tensor.dim()))
    return _in_order(tensor, [*order[:-2], *order[-2:][::-1]])


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return _in_order(tensor, [0, *range(2, tensor.dim()), 1]) if tensor.dim() in (4, 5) else copy_with_layout(tensor)


def _sliced(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.dim():
        return copy_with_layout(tensor)
    return tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1)[..., 1::2].copy_(tensor)


def _expanded(tensor: torch.Tensor) -> torch.Tensor:
    """Return a floating tensor with stride 0 in its first dimension.

    Indices are only copied, since repeating them could make the result undefined.
    """
    if not (tensor.dim() and (tensor.is_floating_point() or tensor.is_complex())):
        return copy_with_layout(tensor)
    return tensor[:1].clone().expand(tensor.shape)


_LAYOUTS: dict[str, tuple[Callable[[torch.Tensor], torch.Tensor], int | None]] = {
    "as given": (copy_with_layout, None),
    "transposed": (_transposed, None),
    "first input transposed": (_transposed, 1),
    "channels-last": (_channels_last, None),
    "sliced": (_sliced, None),
    "expanded": (_expanded, None),
}


def variants(sample: Sample) -> Iterator[tuple[str, Sample]]:
    """Yield the sample once in each distinct layout, with the layout's name."""
    seen = set()
    for name, (change, count) in _LAYOUTS.items():
        made: dict[int, torch.Tensor] = {}

        def convert(tensor: torch.Tensor, change: Any = change, count: Any = count, made: Any = made) -> torch.Tensor:
            if id(tensor) not in made and not unsupported_kind(tensor):
                chosen = change if count is None or len(made) < count else copy_with_layout
                made[id(tensor)] = chosen(tensor.detach()).detach().requires_grad_(tensor.requires_grad)
            return made.get(id(tensor), tensor)

        variant = compat.tree_map_only(torch.Tensor, convert, sample)
        key = tuple(
            tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in made.values() if t.numel()
        )
        if key not in seen:
            seen.add(key)
            yield name, variant

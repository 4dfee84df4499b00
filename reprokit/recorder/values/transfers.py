"""Move large tensors between a GPU and the host, through a little pinned memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_STAGE = 2**25  # bytes


def staged(flat: torch.Tensor, is_pinned: bool) -> Iterator[torch.Tensor]:
    """Yield the pieces of a flat tensor on the host. Each takes the memory of the one before."""
    length = min(len(flat), _STAGE // flat.element_size())
    stage = torch.empty(length, dtype=flat.dtype, device="cpu", pin_memory=is_pinned)
    return (stage[: len(piece)].copy_(piece) for piece in flat.split(length))


def moved(tensor: torch.Tensor, device: Any, copy: bool = False) -> torch.Tensor:
    """As `Tensor.to`. The driver would touch the host's pages in one thread, which takes longer than the transfer."""
    ends = {tensor.device.type, torch.device(device).type}
    if ends != {"cpu", "cuda"} or tensor.nbytes < _STAGE // 8 or not tensor.is_contiguous():
        return tensor.to(device, copy=copy)
    result = torch.empty_like(tensor, device=device)
    rest = result.view(-1)
    for piece in staged(tensor.view(-1), is_pinned=True):
        rest[: len(piece)].copy_(piece)
        rest = rest[len(piece) :]
    return result

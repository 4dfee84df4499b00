"""A few numbers that stand for a tensor, so that two runs can be compared value by value without keeping either."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from reprokit.recorder.values.snapshot import unsupported_kind

_WIDTH, _PROJECTIONS = 1021, 6
_HUGE = 1e8  # as in masks, where it would hide every other element
_NEGLIGIBLE = 1e-4  # a norm below this is held to an absolute error: some gradients are nothing but rounding


@dataclass(frozen=True)
class Fingerprint:
    """Random projections of the elements in row-major order. Their distance is about that of the tensors."""

    numel: int
    norm: float
    projections: tuple[float, ...]

    def distance(self, other: Fingerprint | None) -> float:
        if other is None or other.numel != self.numel:
            return 1.0
        return math.dist(self.projections, other.projections) / max(self.norm, other.norm, _NEGLIGIBLE)


def fingerprint(value: Any) -> Fingerprint | None:
    if not isinstance(value, torch.Tensor) or unsupported_kind(value):
        return None
    value = value.detach()
    flat = (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).reshape(-1).double()
    if not (norm := float(flat.norm())) < _HUGE:
        flat = flat.asinh().nan_to_num(777, 888, -888)
        norm = float(flat.norm())
    weights, whole = _weights(flat.device), len(flat) // _WIDTH * _WIDTH
    rows = torch.cat([flat[:whole].view(-1, _WIDTH) @ weights, flat[whole:][None] @ weights[: len(flat) - whole]])
    signs = torch.randn(rows.shape, generator=torch.Generator().manual_seed(1), dtype=rows.dtype, device="cpu")
    return Fingerprint(len(flat), norm, tuple((rows.cpu() * signs).sum(0).tolist()))


@cache
def _weights(device: torch.device) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        weights = torch.randn(_WIDTH, _PROJECTIONS, generator=seeded, dtype=torch.float64, device="cpu")
        return (weights / math.sqrt(_PROJECTIONS)).to(device)


class Fingerprints:
    """All values of one run."""

    def __init__(self, prints: Iterable[Fingerprint | None]) -> None:
        self._by_numel: dict[int, list[Fingerprint]] = {}
        for one in filter(None, prints):
            self._by_numel.setdefault(one.numel, []).append(one)

    def nearest(self, wanted: Fingerprint) -> float:
        return min(map(wanted.distance, self._by_numel.get(wanted.numel, ())), default=1.0)


def largest_distance(first: list[Fingerprint | None], second: list[Fingerprint | None]) -> float:
    """Compare two lists of results. A gradient that is left out equals one of zeros."""
    pairs = ((a or b, a and b) for a, b in zip(first, second, strict=True))
    return max((one.distance(other) for one, other in pairs if one and (other or one.norm)), default=0.0)

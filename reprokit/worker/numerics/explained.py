"""Spare a costly graph further runs with noise, where those have explained as large a difference already."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from reprokit.model.outcome import Kind
from reprokit.worker.numerics.chunks import flat, slices
from reprokit.worker.numerics.estimate import NoiseEstimate

COSTLY = 2**26  # bytes of a call's tensors, from which its noise takes far longer to measure than all else
_SLIGHT = 5e-6  # of the largest element: what may be taken over in any graph
_OF_HALF_TYPES = 0.06  # in norm: what one gradient of a costly graph may show for all


class Difference(NamedTuple):
    """Each is a share of the same measure of the expected tensor. None is finite for integers, or beside a NaN."""

    largest: float
    norm: float
    bias: float  # in the mean magnitude

    @staticmethod
    def between(expected: torch.Tensor, actual: torch.Tensor) -> Difference:
        """It takes one pass, and waits for the device once."""
        if not (expected.is_floating_point() and expected.numel()):
            return Difference(*[torch.inf] * 3)
        expected, actual, rows = flat(expected), flat(actual), []
        dtype, norm = torch.float64 if expected.element_size() == 8 else torch.float32, torch.linalg.vector_norm
        for part in slices(expected):
            want, got = expected[part].to(dtype), actual[part].to(dtype)
            error, size = (got - want).abs_(), want.abs()
            rows += [error.max(), size.max(), norm(error), norm(size), (got.abs() - size).sum(), size.sum()]
        columns = torch.stack(rows).cpu().double().view(-1, 3, 2).unbind(1)
        totals = columns[0].amax(0), norm(columns[1], dim=0), columns[2].sum(0).abs()
        return Difference(*(float(error / size) for error, size in totals))

    def is_within(self, noise: NoiseEstimate) -> bool:
        """Tell whether it is smaller than the noise in every measure. Single elements would take many more runs."""
        largest, norm, bias = noise.as_shares()
        return self.largest <= largest and self.norm <= norm and self.bias < max(2 * bias, self.norm / 4)


class Explained:
    def __init__(self) -> None:
        self._largest: dict[tuple[Kind, str], Difference] = {}  # by kind and path, and without one for all gradients

    def add(self, kind: Kind, path: str, difference: Difference, tensor_bytes: int) -> None:
        is_costly = tensor_bytes > COSTLY and all(map(math.isfinite, difference))
        paths = [path] if is_costly or difference.largest < _SLIGHT else []
        paths += [""] if is_costly and kind == Kind.GRADIENTS and difference.norm < _OF_HALF_TYPES else []
        for key in ((kind, each) for each in paths):
            self._largest[key] = Difference(*map(max, difference, self._largest.get(key, difference)))

    def covers(self, kind: Kind, path: str, expected: torch.Tensor, actual: torch.Tensor) -> bool:
        """The largest error varies most from call to call. Rounding errors mostly cancel in the mean."""
        if not (earlier := [self._largest[key] for key in ((kind, path), (kind, "")) if key in self._largest]):
            return False
        known, now = Difference(*map(max, zip(*earlier, strict=True))), Difference.between(expected, actual)
        is_alike = now.norm < 2 * known.norm and now.bias < max(2 * known.bias, known.norm / 4)
        return now.largest < 4 * known.largest and (is_alike or known.largest < _SLIGHT)

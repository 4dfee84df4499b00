"""Spare the calls of one graph the runs with noise, where those have explained as large a difference before."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from reprokit.worker.numerics.chunks import flat, slices

_COSTLY = 2**26  # bytes of a call's results, from which its noise takes far longer to measure than all else
_SLIGHT = 5e-6  # of the largest element: what may be taken over in any graph
_OF_HALF_TYPES = 0.06  # in norm: what may be taken over in a costly one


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


class Explained:
    def __init__(self) -> None:
        self._by_tensor: dict[Hashable, Difference] = {}

    def add(self, tensor: Hashable, difference: Difference, result_bytes: int) -> None:
        if difference.largest < _SLIGHT or (result_bytes > _COSTLY and difference.norm < _OF_HALF_TYPES):
            self._by_tensor[tensor] = Difference(*map(max, difference, self._by_tensor.get(tensor, difference)))

    def knows(self, tensor: Hashable) -> bool:
        return tensor in self._by_tensor

    def covers(self, tensor: Hashable, difference: Difference) -> bool:
        """The largest error varies most from call to call. Rounding errors mostly cancel in the mean."""
        known = self._by_tensor[tensor]
        if not difference.largest < 4 * known.largest:
            return False
        is_unbiased = difference.bias < max(2 * known.bias, known.norm / 4)
        return known.largest < _SLIGHT or (difference.norm < 2 * known.norm and is_unbiased)

"""How far apart correct runs can land."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from reprokit.worker.numerics.chunks import (
    chunks,
    flat,
    lower_quartile,
    magnitude,
    mean_magnitude,
    same,
    sampled,
    slices,
    typical_magnitude,
    wide,
)

# Below these relative errors no element is looked into. Vectorised and Triton math is that far from eager's.
FLOORS = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
NOISE_FACTOR = 3  # the largest of a few noisy runs is not the largest possible
_FLOAT8_FLOOR = 0.13
_GROSS = 0.25  # of an element's size, and of all elements
_JUMP = 500  # times the floor: no rounding goes that far, so a tie or a threshold was crossed
_JUMP_IN_A_RUN = 100  # times what most elements of the run are off by


def floor_of(dtype: torch.dtype) -> float:
    return FLOORS.get(dtype, _FLOAT8_FLOOR)


@dataclass
class Spread:
    """The largest error seen. It is relative too, so that one huge element excuses no error in the small ones."""

    absolute: float = 0.0
    relative: float = 0.0

    def add(self, error: torch.Tensor, scale: torch.Tensor) -> None:
        self.absolute = max(self.absolute, float(error.max()))
        self.relative = max(self.relative, float((error / scale).max()))


class NoiseEstimate:
    """An estimate of how far correct runs can be from one tensor of the eager run."""

    def __init__(self, expected: torch.Tensor) -> None:
        self.shape, self.expected = expected.shape, flat(expected)
        self.exact: torch.Tensor | None = None
        self.undefined = torch.zeros_like(self.expected, dtype=torch.bool)  # some run has a NaN or an infinity there
        self.jumps = torch.zeros_like(self.expected, dtype=torch.uint8)  # in how many runs it is another value
        self.overall, self.between_jumps = Spread(), Spread()
        self.rms = self.bias = 0.0  # of the errors between jumps, and of the mean magnitude
        self.runs, self.is_complete = 0, False
        self.typical = (typical_magnitude(self.expected) if self.expected.is_floating_point() else 0) or 1

    def add_run(self, other: torch.Tensor) -> None:
        other = flat(other).to(self.expected.device)
        if self.expected.is_floating_point():
            for part, want, got in chunks(self.expected, other):
                self.undefined[part] |= ~same(got, want) & ~(got.isfinite() & want.isfinite())
        self._add(other)

    def add_float64_run(self, exact: torch.Tensor, drew_random_numbers: bool) -> None:
        exact = flat(exact).to(self.expected.device)
        if self.expected.is_floating_point():
            # Some ops draw other random numbers in float64, and then that run says nothing about rounding.
            errors = (self._errors(part, want, got).max() for part, want, got in chunks(self.expected, exact))
            if not drew_random_numbers or max(errors, default=0) <= 30 * self.overall.absolute:
                self.exact = exact
                self._add(exact)
        elif not drew_random_numbers:
            self._add(exact)

    def _errors(self, part: slice, want: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
        return magnitude(got - want).where(~self.undefined[part], 0)

    def _add(self, other: torch.Tensor) -> None:
        self.runs += 1
        if not self.expected.is_floating_point():
            self.jumps += other != self.expected
            return
        squares, jump = 0.0, self._least_jump(other)
        for part, want, got in chunks(self.expected, other):
            error, scale = self._errors(part, want, got), magnitude(want) + self.typical
            self.overall.add(error, scale)
            jumped = error > jump * scale
            self.jumps[part] += jumped
            self.between_jumps.add(error.masked_fill_(jumped, 0), scale)
            squares += float(error.dot(error))
        self.rms = max(self.rms, math.sqrt(squares / max(len(other), 1)))
        self.bias = max(self.bias, abs(mean_magnitude(other)[0] - mean_magnitude(self.expected)[0]))

    def _least_jump(self, other: torch.Tensor) -> float:
        """The dtype does not tell it: under autocast or TF32, float32 results have the errors of a narrower one."""
        want, got = sampled(self.expected), sampled(other)
        errors = magnitude(got - want) / (magnitude(want) + self.typical)
        usual = lower_quartile(errors[want != 0])
        return min(_GROSS, max(_JUMP * floor_of(self.expected.dtype), _JUMP_IN_A_RUN * usual))

    @cached_property
    def _sizes(self) -> tuple[float, float, float]:
        """The largest of the expected magnitudes, the sum of their squares, and their sum."""
        largest = squares = total = 0.0
        for part in slices(self.expected):
            size = magnitude(self.expected[part].double())
            most, square, part_total = torch.stack([size.max(), size.dot(size), size.sum()]).tolist()
            largest, squares, total = max(largest, most), squares + square, total + part_total
        return largest, squares, total

    def as_shares(self) -> tuple[float, float, float]:
        """Return the largest error, the norm of those between jumps and the bias, each over the tensor's own."""
        largest, squares, total = self._sizes
        if not squares:
            return 0, 0, 0
        count = len(self.expected)
        return self.overall.absolute / largest, self.rms * math.sqrt(count / squares), self.bias * count / total

    def allowance(self, spread: Spread, size: torch.Tensor) -> torch.Tensor:
        return NOISE_FACTOR * (spread.relative * (size + self.typical)).clamp(max=spread.absolute)

    @property
    def other_jumps(self) -> int:
        """Return how many more elements may jump.

        An element that jumps in few runs lies near a threshold, and so may others. One that jumps in most is a tie,
        which says nothing of the rest. Only all runs together tell them apart.
        """
        counts = (self.jumps[part] for part in slices(self.jumps) if self.is_complete)
        return NOISE_FACTOR * sum(int(((count > 0) & (count <= max(self.runs // 3, 1))).sum()) for count in counts)

    def is_gross(self, tensor: torch.Tensor) -> bool:
        """Tell whether many floating-point elements that eager does define are about as far off as they are large."""
        if not self.expected.is_floating_point():
            return False
        far = 0
        for part, want, got in chunks(self.expected, flat(tensor)):
            far += int(((got - want).abs() > _GROSS * (want.abs() + _GROSS))[~self.undefined[part]].sum())
        return far > _GROSS * len(self.expected)

    def error_of(self, tensor: torch.Tensor) -> float:
        """Return the error against float64, or against eager if there is no float64 run.

        A misplaced NaN counts as 1.
        """
        exact, got = wide(self.expected if self.exact is None else self.exact), wide(flat(tensor))
        differs = ~same(exact, got)
        if not (exact.is_floating_point() and differs.any()):
            return float(differs.sum()) / max(differs.numel(), 1)
        scale = float(magnitude(exact).max()) or 1.0
        return float(((got - exact).abs() / scale).nan_to_num(1, 1).where(differs, 0).max())

"""Decide whether two tensors differ by more than rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

# Below these relative errors nothing is looked into. Vectorised and Triton math is that far from eager's.
_FLOORS = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_FLOAT8_FLOOR = 0.13
_NOISE_FACTOR = 3  # the largest of a few noisy runs is not the largest possible
_GROSS = 0.25  # of an element's size, and of all elements
_SAMPLE = 2**16
_CHUNK_SIZE = 2**18
UNBOUNDED = 1e9  # the severity of a wrong integer, NaN or infinity


@dataclass(frozen=True)
class Tolerance:
    """The tolerances that the user set, which replace the measured noise."""

    rtol: float | None = None
    atol: float | None = None

    @property
    def given(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Mismatch:
    summary: str
    rtol: float
    atol: float
    severity: float


class NoiseEstimate:
    """An estimate of how far correct runs can be from one tensor of the eager run."""

    def __init__(self, expected: torch.Tensor) -> None:
        self.shape, self.expected = expected.shape, _flat(expected)
        self.exact: torch.Tensor | None = None
        self.open = torch.zeros_like(self.expected, dtype=torch.bool)
        # Bounded both absolutely and relatively, so that one huge element excuses no error in the small ones.
        self.noise = self.relative_noise = 0.0
        self._typical = _typical(self.expected) or 1

    def add_run(self, other: torch.Tensor) -> None:
        other = _flat(other).to(self.expected.device)
        for part, want, got in _chunks(self.expected, other):
            self.open[part] |= ~_same(got, want) & ~(got.isfinite() & want.isfinite() & want.is_floating_point())
        self._widen(*self._distance(other))

    def add_float64_run(self, exact: torch.Tensor, drew_random_numbers: bool) -> None:
        exact = _flat(exact).to(self.expected.device)
        if not self.expected.is_floating_point():
            if not drew_random_numbers:
                self.open |= exact != self.expected
            return
        own_error, relative = self._distance(exact)
        # Some ops draw other random numbers in float64, and then that run says nothing about rounding.
        if not drew_random_numbers or own_error <= 30 * self.noise:
            self.exact = exact
            self._widen(own_error, relative)

    def allowance(self, magnitude: torch.Tensor) -> torch.Tensor:
        return _NOISE_FACTOR * (self.relative_noise * (magnitude + self._typical)).clamp(max=self.noise)

    def is_gross(self, tensor: torch.Tensor) -> bool:
        """Tell whether many floating-point elements that eager does define are about as far off as they are large."""
        if not self.expected.is_floating_point():
            return False
        far = 0
        for part, want, got in _chunks(self.expected, _flat(tensor)):
            far += int(((got - want).abs() > _GROSS * (want.abs() + _GROSS))[~self.open[part]].sum())
        return far > _GROSS * len(self.expected)

    def error_of(self, tensor: torch.Tensor) -> float:
        """Return the error against float64, or against eager if there is no float64 run.

        A misplaced NaN counts as 1.
        """
        exact, got = _wide(self.expected if self.exact is None else self.exact), _wide(_flat(tensor))
        differs = ~_same(exact, got)
        if not (exact.is_floating_point() and differs.any()):
            return float(differs.sum()) / max(differs.numel(), 1)
        scale = float(_magnitude(exact).max()) or 1.0
        return float(((got - exact).abs() / scale).nan_to_num(1, 1).where(differs, 0).max())

    def _distance(self, other: torch.Tensor) -> tuple[float, float]:
        largest = relative = 0.0
        for part, want, got in _chunks(self.expected, other) if self.expected.is_floating_point() else ():
            error = _magnitude(got - want).where(~self.open[part], 0)
            largest = max(largest, float(error.max()))
            relative = max(relative, float((error / (_magnitude(want) + self._typical)).max()))
        return largest, relative

    def _widen(self, noise: float, relative: float) -> None:
        self.noise, self.relative_noise = max(self.noise, noise), max(self.relative_noise, relative)


def judge(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance, estimate: NoiseEstimate | None = None
) -> Mismatch | None:
    """Return the mismatch between two tensors, if any. Without a noise estimate, a mismatch is only a suspicion."""
    if not expected.numel() or (expected.element_size() > 1 and torch.equal(expected, actual)):
        return None
    judge_kind = _judge_floats if expected.is_floating_point() or expected.is_complex() else _judge_integers
    return judge_kind(_flat(expected), _flat(actual), tolerance, estimate)


def _judge_integers(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance, estimate: NoiseEstimate | None
) -> Mismatch | None:
    worst = _Worst()
    for part, want, got in _chunks(expected, actual):
        bad = (want != got) & ~estimate.open[part] if estimate else want != got
        worst.add(want, got, bad, bad.double())
    # Where noise flips some elements, another rounding flips about as many others.
    if worst.count <= (_NOISE_FACTOR * int(estimate.open.sum()) if estimate else 0):
        return None
    return Mismatch(worst.summary(len(expected)), 0, 0, UNBOUNDED)


def _judge_floats(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance, estimate: NoiseEstimate | None
) -> Mismatch | None:
    rtol = _FLOORS.get(expected.dtype, _FLOAT8_FLOOR) if tolerance.rtol is None else tolerance.rtol
    floor = rtol * _typical(expected) + torch.finfo(expected.dtype).tiny if tolerance.atol is None else tolerance.atol
    measured = None if tolerance.given else estimate
    atol = floor if tolerance.given else _round_up(floor + (_NOISE_FACTOR * measured.noise if measured else 0))
    worst, largest_error, seen_by_the_pair = _Worst(), 0.0, False
    for part, want, got in _chunks(expected, actual):
        magnitude, error = _magnitude(want), (got - want).abs()
        allowed = floor + rtol * magnitude + (measured.allowance(magnitude) if measured else 0)
        bad = ~_same(want, got) & ~(error <= allowed)
        if estimate:
            bad &= ~estimate.open[part]
        if measured and measured.exact is not None:
            exact = _wide(measured.exact[part])
            reachable = _wide(exact.to(expected.dtype))
            bad &= ~(_same(reachable, got) | ((got - exact).abs() <= allowed + rtol * _magnitude(exact)))
        if bad.any():
            worst.add(want, got, bad, (error / allowed).nan_to_num(UNBOUNDED, UNBOUNDED))
            largest_error = max(largest_error, float(error[bad].max()))
            seen_by_the_pair |= not (error <= atol + rtol * magnitude)[bad].all()
    if not worst.count:
        return None
    if not seen_by_the_pair:  # the repro has only one rtol and one atol, and must still see it
        rtol, atol = 0, float(f"{largest_error / 2:.1g}")
    return Mismatch(worst.summary(len(expected)), rtol, atol, min(worst.excess, UNBOUNDED))


@dataclass
class _Worst:
    count: int = 0
    excess: float = 0.0
    pair: tuple[float, ...] = ()

    def add(self, want: torch.Tensor, got: torch.Tensor, bad: torch.Tensor, excess: torch.Tensor) -> None:
        self.count += int(bad.sum())
        largest, position = excess.where(bad, 0).max(0)
        if largest > self.excess:
            self.excess, self.pair = float(largest), (want[position].item(), got[position].item())

    def summary(self, elements: int) -> str:
        spelled = (f"{number:.7g}" if isinstance(number, float) else str(number) for number in self.pair)
        return "{} of {} elements differ: eager gives {}, compiled {}".format(self.count, elements, *spelled)


def count_non_finite(tensor: torch.Tensor | None) -> int:
    if tensor is None or tensor.dtype not in _FLOORS or tensor.sum().isfinite():
        return 0
    return tensor.numel() - int(tensor.isfinite().sum())


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _chunks(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Yield both tensors in widened chunks.

    A comparison makes several float64 copies, of what may be a model's largest tensor.
    """
    length = _CHUNK_SIZE * (1 if first.is_cpu else 16)
    for start in range(0, len(first), length):
        part = slice(start, start + length)
        yield part, _wide(first[part]), _wide(second[part])


def _magnitude(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs().nan_to_num(0, 0, 0)


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _typical(flat: torch.Tensor) -> float:
    """Return a typical magnitude: the lower quartile, since masks fill up to half a tensor with huge numbers."""
    sample = _magnitude(flat[:: max(len(flat) // _SAMPLE, 1) | 1].double())
    sample = sample[sample > 0]
    return float(sample.quantile(0.25, interpolation="lower")) if sample.numel() else 0.0


def _round_up(number: float) -> float:
    if number < 1e-30 or not math.isfinite(number):
        return 0.0
    unit = 10.0 ** math.floor(math.log10(number))
    return float(f"{math.ceil(number / unit) * unit:.1g}")

"""Decide whether two tensors differ by more than rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

# Below these relative errors nothing is looked into. Vectorised and Triton math is that far from eager's.
_FLOORS = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_FLOAT8_FLOOR = 0.13
_NOISE_FACTOR = 3  # the largest of a few noisy runs is not the largest possible
_SAMPLE = 2**16
_UNBOUNDED = 1e9


@dataclass(frozen=True)
class Tolerance:
    """What the user set, in place of the measured noise."""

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


class Yardstick:
    """How far honest runs land from one tensor of the eager run."""

    def __init__(self, expected: torch.Tensor) -> None:
        self.expected = _comparable(expected)
        self.exact: torch.Tensor | None = None
        self.noise = torch.zeros_like(self.expected)
        self.open = torch.zeros_like(self.expected, dtype=torch.bool)

    def add_run(self, other: torch.Tensor) -> None:
        other = _comparable(other).to(self.expected.device)
        differs = ~_same(other, self.expected)
        if self.expected.is_floating_point():
            finite = other.isfinite() & self.expected.isfinite()
            self.noise = torch.maximum(self.noise, (other - self.expected).abs().where(finite, 0))
            differs &= ~finite
        self.open |= differs

    def add_float64_run(self, exact: torch.Tensor, drew_random_numbers: bool) -> None:
        exact = _comparable(exact).to(self.expected.device)
        if not self.expected.is_floating_point():
            if not drew_random_numbers:
                self.open |= exact != self.expected
            return
        own_error = (exact - self.expected).abs().nan_to_num(0, 0, 0)
        # Some ops draw other random numbers in float64, and then that run says nothing about rounding.
        if not drew_random_numbers or own_error.max() <= 30 * self.noise.max():
            self.exact, self.noise = exact, torch.maximum(self.noise, own_error)

    def error_of(self, tensor: torch.Tensor) -> float:
        """Against float64, or against eager where there is no such run. A NaN in the wrong place counts as 1."""
        exact, got = self.expected if self.exact is None else self.exact, _comparable(tensor)
        differs = ~_same(exact, got)
        if not (exact.is_floating_point() and differs.any()):
            return float(differs.sum()) / max(differs.numel(), 1)
        scale = float(exact.abs().nan_to_num(0, 0, 0).max()) or 1.0
        return float(((got - exact).abs() / scale).nan_to_num(1, 1).where(differs, 0).max())


def judge(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance, yardstick: Yardstick | None = None
) -> Mismatch | None:
    """Without a yardstick, a mismatch is only a suspicion."""
    if not expected.numel() or (expected.element_size() > 1 and torch.equal(expected, actual)):
        return None
    want, got = _comparable(expected), _comparable(actual)
    bad = ~_same(want, got)
    if yardstick:
        bad &= ~yardstick.open
    if not want.is_floating_point():
        # Where noise flips some elements, another rounding flips about as many others.
        if bad.sum() <= (_NOISE_FACTOR * yardstick.open.sum() if yardstick else 0):
            return None
        return Mismatch(_summary(want, got, bad, bad.long()), 0, 0, _UNBOUNDED)

    magnitude = want.abs().nan_to_num(0, 0, 0)
    real_dtype = expected.real.dtype if expected.is_complex() else expected.dtype
    rtol = _FLOORS.get(real_dtype, _FLOAT8_FLOOR) if tolerance.rtol is None else tolerance.rtol
    typical = _typical(magnitude)
    atol = rtol * typical + torch.finfo(real_dtype).tiny if tolerance.atol is None else tolerance.atol
    allowed = atol + rtol * magnitude
    if yardstick and not tolerance.given:
        noise = yardstick.noise.where(~yardstick.open, 0)
        # Bounded both absolutely and relatively, so that one huge element excuses no error in the small ones.
        scale = magnitude + (typical or 1)
        allowed += _NOISE_FACTOR * torch.minimum(noise.max(), (noise / scale).max() * scale)
        atol += _NOISE_FACTOR * noise.max().item()
        if (exact := yardstick.exact) is not None:
            reachable = _comparable(exact.to(real_dtype))
            bad &= ~(_same(reachable, got) | ((got - exact).abs() <= allowed + rtol * exact.abs().nan_to_num(0, 0, 0)))
    error = (got - want).abs()
    bad &= ~(error <= allowed)
    if not bad.any():
        return None
    excess = (error / allowed).nan_to_num(_UNBOUNDED, _UNBOUNDED).where(bad, 0)
    atol = atol if tolerance.given else _round_up(atol)
    if (error <= atol + rtol * magnitude)[bad].all():  # the repro's one pair of numbers must still see it
        rtol, atol = 0, float(f"{error[bad].max().item() / 2:.1g}")
    return Mismatch(_summary(want, got, bad, excess), rtol, atol, min(excess.max().item(), _UNBOUNDED))


def count_non_finite(tensor: torch.Tensor | None) -> int:
    if tensor is None or tensor.dtype not in _FLOORS or tensor.sum().isfinite():
        return 0
    return tensor.numel() - int(tensor.isfinite().sum())


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _typical(magnitude: torch.Tensor) -> float:
    """The lower quartile, since masks fill up to half a tensor with huge numbers."""
    sample = magnitude.flatten()[:: max(magnitude.numel() // _SAMPLE, 1) | 1]
    sample = sample[sample > 0]
    return float(sample.quantile(0.25, interpolation="lower")) if sample.numel() else 0.0


def _round_up(number: float) -> float:
    if number < 1e-30 or not math.isfinite(number):
        return 0.0
    unit = 10.0 ** math.floor(math.log10(number))
    return float(f"{math.ceil(number / unit) * unit:.1g}")


def _summary(want: torch.Tensor, got: torch.Tensor, bad: torch.Tensor, excess: torch.Tensor) -> str:
    worst = int(excess.flatten().argmax())
    first, second = (tensor.flatten()[worst].item() for tensor in (want, got))
    spelled = (f"{number:.7g}" if isinstance(number, float) else str(number) for number in (first, second))
    return "{} of {} elements differ: eager gives {}, compiled {}".format(int(bad.sum()), bad.numel(), *spelled)

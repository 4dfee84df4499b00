"""Decide whether two tensors differ by more than rounding: in single elements, in most of them, or by a bias."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch

from reprokit.model.outcome import MEAN_MAGNITUDE
from reprokit.worker.numerics.chunks import chunks, flat, magnitude, mean_magnitude, same, typical_magnitude, wide
from reprokit.worker.numerics.estimate import FLOORS, NOISE_FACTOR, NoiseEstimate, Spread, floor_of

UNBOUNDED = 1e9  # the severity of a wrong integer, NaN or infinity
_MANY = 16  # elements, from which on their statistics mean something
_BIAS_IN_ULPS = 0.6  # rounding one constant to a half type moves every element by up to 0.5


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
    seen_by: str = ""  # what a repro appends to the tensor before it compares
    expects_non_finite: bool = False  # in the element that differs most


def judge(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance, estimate: NoiseEstimate | None = None
) -> Mismatch | None:
    """Return the mismatch between two tensors, if any. Without a noise estimate, a mismatch is only a suspicion."""
    if not expected.numel() or (expected.element_size() > 1 and torch.equal(expected, actual)):
        return None
    is_real, expected, actual = expected.is_floating_point(), flat(expected), flat(actual)
    if not expected.is_floating_point():
        return _judge_integers(expected, actual, estimate)
    in_elements = _judge_floats(expected, actual, tolerance, estimate)
    if tolerance.given or not is_real or (in_elements and not estimate):
        return in_elements
    return in_elements or _judge_bias(expected, actual, estimate)


@dataclass
class _Wrong:
    """The elements beyond one bound."""

    spread: Spread = field(default_factory=Spread)
    permitted: int = 0
    skips_jumps: bool = False
    count: int = 0
    excess: float = 0.0
    largest_error: float = 0.0
    pair: tuple[float, ...] = ()
    seen_by_the_pair: bool = False  # of tolerances that a repro would get

    def add(self, want: torch.Tensor, got: torch.Tensor, bad: torch.Tensor, excess: torch.Tensor) -> None:
        self.count += int(bad.sum())
        largest, position = excess.where(bad, 0).max(0)
        if largest > self.excess:
            self.excess, self.pair = float(largest), (want[position].item(), got[position].item())

    def summary(self, elements: int) -> str:
        spelled = (f"{number:.7g}" if isinstance(number, float) else str(number) for number in self.pair)
        return "{} of {} elements differ: eager gives {}, compiled {}".format(self.count, elements, *spelled)


def _judge_integers(expected: torch.Tensor, actual: torch.Tensor, estimate: NoiseEstimate | None) -> Mismatch | None:
    wrong = _Wrong()
    for part, want, got in chunks(expected, actual):
        bad = (want != got) & (estimate.jumps[part] == 0) if estimate else want != got
        wrong.add(want, got, bad, bad.double())
    if wrong.count <= (estimate.other_jumps if estimate else 0):
        return None
    return Mismatch(wrong.summary(len(expected)), 0, 0, UNBOUNDED)


def _bounds(measured: NoiseEstimate | None) -> list[_Wrong]:
    """No element may pass the largest noise, few the largest between jumps, and under a quarter the usual noise."""
    if not measured:
        return [_Wrong()]
    bounds, elements = [_Wrong(measured.overall)], len(measured.expected)
    if measured.between_jumps != measured.overall:
        bounds.append(_Wrong(measured.between_jumps, measured.other_jumps, skips_jumps=True))
    if elements >= _MANY:
        usual = Spread(measured.rms, measured.between_jumps.relative)
        bounds.append(_Wrong(usual, elements // 4 + measured.other_jumps, skips_jumps=True))
    return bounds


def _judge_floats(
    expected: torch.Tensor, actual: torch.Tensor, tolerance: Tolerance, estimate: NoiseEstimate | None
) -> Mismatch | None:
    rtol = floor_of(expected.dtype) if tolerance.rtol is None else tolerance.rtol
    tiny = torch.finfo(expected.dtype).tiny
    floor = rtol * typical_magnitude(expected) + tiny if tolerance.atol is None else tolerance.atol
    measured = None if tolerance.given else estimate
    bounds = _bounds(measured)
    atols = [floor if tolerance.given else round_up(floor + NOISE_FACTOR * b.spread.absolute) for b in bounds]
    for part, want, got in chunks(expected, actual):
        size, error = magnitude(want), (got - want).abs()
        differs = ~(error <= floor + rtol * size)
        if not differs.any():
            continue
        differs &= ~same(want, got) & ~estimate.undefined[part] if estimate else ~same(want, got)
        nearest = error
        if measured and measured.exact is not None:
            exact = wide(measured.exact[part])
            differs &= ~same(wide(exact.to(expected.dtype)), got)
            nearest = error.fmin((got - exact).abs() - rtol * magnitude(exact))
        for wrong, atol in zip(bounds, atols, strict=True):
            allowed = floor + rtol * size + (measured.allowance(wrong.spread, size) if measured else 0)
            bad = differs & ~(nearest <= allowed)
            if measured and wrong.skips_jumps:
                bad &= measured.jumps[part] == 0
            if bad.any():
                wrong.add(want, got, bad, (error / allowed).nan_to_num(UNBOUNDED, UNBOUNDED))
                wrong.largest_error = max(wrong.largest_error, float(error[bad].max()))
                wrong.seen_by_the_pair |= not (error <= atol + rtol * size)[bad].all()
    for wrong, atol in zip(bounds, atols, strict=True):
        if wrong.count > wrong.permitted:
            # The repro has only one rtol and one atol, and must still see it.
            rtol, atol = (rtol, atol) if wrong.seen_by_the_pair else (0, float(f"{wrong.largest_error / 2:.1g}"))
            mismatch = Mismatch(wrong.summary(len(expected)), rtol, atol, min(wrong.excess, UNBOUNDED))
            return replace(mismatch, expects_non_finite=not all(map(math.isfinite, wrong.pair[:1])))
    return None


def _judge_bias(expected: torch.Tensor, actual: torch.Tensor, estimate: NoiseEstimate | None) -> Mismatch | None:
    """Rounding errors cancel in a mean, so it shows a fault far smaller than any single element does."""
    want, elements = mean_magnitude(expected)
    if elements < _MANY or not math.isfinite(want) or (estimate and estimate.undefined.any()):
        return None
    got, info = mean_magnitude(actual)[0], torch.finfo(expected.dtype)
    floor = _BIAS_IN_ULPS * info.eps if expected.element_size() == 2 else floor_of(expected.dtype)
    allowed = floor * want + info.tiny + (NOISE_FACTOR * estimate.bias if estimate else 0)
    if abs(got - want) <= allowed:
        return None
    change = got / want - 1
    summary = f"the elements are {abs(change):.2%} too {'large' if change > 0 else 'small'} on average"
    return Mismatch(summary, float(f"{abs(change) / 2:.1g}"), 0, abs(got - want) / allowed, MEAN_MAGNITUDE)


def count_non_finite(tensor: torch.Tensor | None) -> int:
    if tensor is None or tensor.dtype not in FLOORS or tensor.sum().isfinite():
        return 0
    return tensor.numel() - int(tensor.isfinite().sum())


def round_up(number: float) -> float:
    if number < 1e-30 or not math.isfinite(number):
        return 0.0
    unit = 10.0 ** math.floor(math.log10(number))
    return float(f"{math.ceil(number / unit) * unit:.1g}")

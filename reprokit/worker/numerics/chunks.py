"""Walk through tensors in float64, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch

_SAMPLE = 2**16
CHUNK_SIZE = 2**18


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def chunks(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Yield two flat tensors in widened chunks.

    A comparison makes several float64 copies, of what may be a model's largest tensor.
    """
    for part in slices(first):
        yield part, wide(first[part]), wide(second[part])


def pieces(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return views that cover a tensor, for elementwise work whose temporaries are to be small."""
    if tensor.numel() <= CHUNK_SIZE:
        return [tensor]
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not in_memory_order.is_contiguous():
        return [tensor]
    values = in_memory_order.view(-1)
    return [values[part] for part in slices(values)]


def slices(values: torch.Tensor) -> Iterator[slice]:
    length = CHUNK_SIZE * (1 if values.is_cpu else 16)
    return (slice(start, start + length) for start in range(0, len(values), length))


def magnitude(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs().nan_to_num_(0, 0, 0)


def same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def sampled(values: torch.Tensor) -> torch.Tensor:
    """Return elements from all over a flat tensor, at the same places for tensors of one length."""
    return values[:: max(len(values) // _SAMPLE, 1) | 1].double()


def lower_quartile(sample: torch.Tensor) -> float:
    return float(sample.cpu().kthvalue((len(sample) - 1) // 4 + 1).values) if sample.numel() else 0.0


def typical_magnitude(values: torch.Tensor) -> float:
    """Return the lower quartile, since masks fill up to half a tensor with huge numbers."""
    sample = magnitude(sampled(values))
    return lower_quartile(sample[sample > 0])


def mean_magnitude(values: torch.Tensor) -> tuple[float, float]:
    """Return the mean size of the finite elements, and how many of them really count towards it."""
    total = squares = 0.0
    for part in slices(values):
        sizes = magnitude(values[part].double())
        total, squares = total + float(sizes.sum()), squares + float(sizes.dot(sizes))
    return total / max(len(values), 1), total * total / squares if squares else 0.0


def relative_error(exact: torch.Tensor, other: torch.Tensor) -> float:
    """Return the norm of the difference over that of `exact`, and 1 at most."""
    error = norm = 0.0
    for _, want, got in chunks(flat(exact), flat(other)):
        if not want.is_floating_point():
            want, got = want.double(), got.double()
        error, norm = error + float(magnitude(got - want).square().sum()), norm + float(magnitude(want).square().sum())
    return min((error / norm) ** 0.5, 1.0) if norm else float(error > 0)

"""Run a program with other rounding errors, tie-breaks and uninitialised memory, to measure its noise."""

from __future__ import annotations

import contextlib
import math
import random
import re
from typing import Any

import torch

from reprokit import compat
from reprokit.recorder.values.snapshot import storage_of
from reprokit.recorder.values.subclasses import PlainTensorMode
from reprokit.worker.memory import free_bytes
from reprokit.worker.numerics.chunks import CHUNK_SIZE, pieces
from reprokit.worker.numerics.float64 import WIDER

NOISY_RUNS = 6
# Correct float32 kernels differ by a few ulps. Half types compute in float32 and round once.
_ULPS = 8
_MOST_ULPS_OF_A_SUM = 64  # beyond 4096 terms, kernels add in blocks
_TF32_EPS = 2.0**-11
_SURELY_FREE = 2**27  # bytes
_LARGEST_COUNT = 2**16  # above it, too many rounded values are whole by chance

# These move or choose values and round nothing, so a tie in them is the same tie everywhere.
_EXACT = frozenset(
    """abs neg sign sgn clone copy fill zero cat stack index index_select gather scatter embedding where masked_fill
    masked_select masked_scatter clamp clamp_min clamp_max hardtanh relu threshold maximum minimum fmax fmin max min
    amax amin aminmax floor ceil round trunc floor_divide remainder fmod copysign nan_to_num constant_pad_nd flip roll
    repeat tril triu lift_fresh lift_fresh_copy _unsafe_view _unsafe_index full full_like new_full zeros zeros_like
    new_zeros ones ones_like new_ones scalar_tensor eye hardtanh_backward threshold_backward select_backward
    slice_backward select_scatter slice_scatter max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    histc searchsorted bucketize nextafter _local_scalar_dense equal rand rand_like randn randn_like uniform normal
    bernoulli set wait_tensor wait_tensors all_gather_into_tensor all_to_all_single broadcast""".split()  # noqa: SIM905
)
UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_BREAKS_TIES = ("argmax", "argmin", "max", "min", "topk", "sort", "kthvalue", "median", "nanmedian", "mode")
_FUSED_SUMS = re.compile(r"(batch|layer|group|rms)_norm|softmax")
_SUMS = ("sum", "mean", "var", "var_mean")
_TALLIES = ("sum", "cumsum", "scatter_add", "index_add", "index_put", "bincount")
# Whatever this kernel does, another correct one takes the products inside these in TF32, where that is allowed.
_FUSED_PRODUCTS = re.compile(r"attention|cudnn_rnn")
_PRODUCTS = ("addbmm", "mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward")


class RoundingNoiseMode(PlainTensorMode):
    """Move results by a rounding error, fill uninitialised memory, and break ties another way.

    Runs 2k and 2k + 1 move every value in opposite directions, so a nearby threshold is crossed in one of them.
    """

    def __init__(self, run: int) -> None:
        super().__init__()
        self._run, self._sign = run, 1 - 2 * (run % 2)
        self._generators: dict[torch.device, torch.Generator] = {}
        self._starts = random.Random(run // 2)
        self._table: torch.Tensor | None = None

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if compat.operators.is_higher_order(func):
            return compat.tree_map_only(torch.Tensor, self._round_otherwise, func(*args, **kwargs))
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in UNINITIALISED:
            return self._fill(func(*args, **kwargs))
        if name in ("resize", "resize_as"):
            held = len(storage_of(args[0]))
            self._fill(storage_of(result := func(*args, **kwargs))[held:])
            return result
        if name in _BREAKS_TIES and (result := self._break_ties_otherwise(func, name, args, kwargs)) is not None:
            return result
        if name in _EXACT or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name == "_to_copy":
            result = func(*args, **kwargs)
            return self._round_otherwise(result) if result.element_size() < args[0].element_size() else result
        if torch.Tag.pointwise not in func.tags:
            written = compat.operators.written_positions(func)  # the op would change the moved copy
            args = tuple(
                self._as_terms(arg, name) if isinstance(arg, torch.Tensor) and position not in written else arg
                for position, arg in enumerate(args)
            )
        inner_errors = self._inner_errors(func, args, kwargs) if _FUSED_SUMS.search(name) else []
        result = func(*args, **kwargs)
        for tensor, error in zip(compat.tree_leaves(result), inner_errors, strict=False):
            if error is not None and torch.is_tensor(tensor) and tensor.shape == error.shape and _takes_noise(tensor):
                tensor.add_(error)
        terms = args[0].numel() // max(compat.tree_leaves(result)[0].numel(), 1) if name in _SUMS else 1
        ulps = min(max(_ULPS, math.sqrt(terms)), _MOST_ULPS_OF_A_SUM)
        if _FUSED_PRODUCTS.search(name) and _may_use_tf32(name, args[0]):
            ulps = 2 * _TF32_EPS / torch.finfo(torch.float32).eps
        return compat.tree_map_only(torch.Tensor, lambda tensor: self._round_otherwise(tensor, ulps), result)

    def _inner_errors(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor | None]:
        """Estimate how rounding in a fused op's own means and sums changes each result.

        It moves a whole row one way, and later sums add that up. Only the difference of two runs of the op's
        decomposition is taken, so that a wrong decomposition does not pass for noise.
        """
        parts = compat.operators.decomposition_of(func)
        if parts is None or not (torch.is_tensor(args[0]) and args[0].element_size() > 2):
            return []
        if not _has_room_for(args[0], copies=32):
            return []

        def run(mode: Any) -> list[Any]:
            own_args, own_kwargs = compat.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            with mode:
                return compat.tree_leaves(parts(*own_args, **own_kwargs))

        try:
            pairs = zip(run(self), run(contextlib.nullcontext()), strict=True)
            return [(a - b).nan_to_num(0, 0, 0) if torch.is_tensor(a) and _takes_noise(a) else None for a, b in pairs]
        except (RuntimeError, AssertionError):  # it need not take all that the kernel takes
            return []

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        """Return values in [-1, 1], from a private generator so that the program's random numbers are unchanged."""
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._run // 2)
        values = torch.rand(
            like.shape, generator=self._generators[like.device], device=like.device, dtype=torch.float32
        )
        return values.mul_(2 * self._sign).sub_(self._sign)

    def _for_a_piece(self, piece: torch.Tensor) -> torch.Tensor:
        """The CPU's generator is slow, so the pieces of large tensors take their values from anywhere in one table."""
        if piece.shape != (CHUNK_SIZE,) or not piece.is_cpu:
            return self._uniform(piece)
        if self._table is None:
            self._table = self._uniform(piece.new_empty(8 * CHUNK_SIZE))
        start = self._starts.randrange(7 * CHUNK_SIZE)
        return self._table[start : start + CHUNK_SIZE]

    def _round_otherwise(self, result: torch.Tensor, ulps: float = _ULPS) -> torch.Tensor:
        for piece in pieces(result) if _takes_noise(result) else ():
            step = torch.finfo(piece.dtype).eps * (1 if piece.element_size() == 2 else ulps)
            moved = torch.addcmul(piece, piece, self._for_a_piece(piece), value=step).to(piece.dtype)
            torch.where(_stays(piece, moved), piece, moved, out=piece)
        return result

    def _as_terms(self, operand: torch.Tensor, name: str) -> torch.Tensor:
        """Perturb all terms of a sum the same way, since its error grows with the terms, however small the result."""
        if not _takes_noise(operand) or operand.element_size() == 2 or "grid_sampler" in name:
            return operand
        if name in _TALLIES and _holds_counts(operand):
            return operand
        if not _has_room_for(operand, copies=4):
            return operand
        eps = torch.finfo(operand.dtype).eps
        multiplies = name in _PRODUCTS or _FUSED_PRODUCTS.search(name)
        spread = _TF32_EPS if multiplies and _may_use_tf32(name, operand) else eps
        # Kernels may rely on the layout that they were handed.
        same_layout = torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device=operand.device)
        for piece in pieces(same_layout.copy_(operand)):
            moved = piece + piece.abs() * (self._for_a_piece(piece) * spread + self._sign * eps)
            if spread > eps:  # Triton cuts the bits off, which shrinks every product
                moved *= 1 + self._sign * spread / 2
            piece.copy_(torch.where(moved.isfinite(), moved, piece))
        return same_layout

    def _fill(self, result: torch.Tensor) -> torch.Tensor:
        if result.layout != torch.strided or result.is_quantized:
            return result
        if result.is_floating_point() or result.is_complex():
            return result.fill_(float("nan") if self._sign > 0 else 123.0)
        return result.fill_(self._run % 2)  # still a valid index

    def _break_ties_otherwise(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the op on its input in another order, and map the indices back."""
        named = compat.operators.named_arguments(func, args, kwargs)
        if "dim" not in named or named.get("stable") or compat.operators.mutates_arguments(func) or not args[0].dim():
            return None
        source, dim = (args[0].flatten(), 0) if named["dim"] is None else (args[0], named["dim"])
        positions = torch.arange(source.shape[dim], device=source.device)
        order = positions.flip(0) if self._run % 2 == 0 else self._uniform(positions).argsort()
        result = func(source.index_select(dim, order).reshape(args[0].shape), *args[1:], **kwargs)
        return order.take(result) if name.startswith("arg") else (result[0], order.take(result[1]))


def _has_room_for(tensor: torch.Tensor, copies: int) -> bool:
    """Less noise can only excuse less, and the float64 run is still to come."""
    return (needed := copies * tensor.nbytes) < _SURELY_FREE or needed < free_bytes(tensor.device)


def _stays(values: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    """Return a mask of values that would overflow, or were almost surely not rounded: counts, and such as 0.25."""
    if values.is_complex():
        return ~moved.isfinite()
    is_whole = values == values.round()
    if values.element_size() == 2:  # whose large values are all whole
        return is_whole
    size = moved.abs()
    is_whole &= size < _LARGEST_COUNT
    return is_whole.logical_or_(values == values.to(torch.bfloat16)).logical_or_(size == math.inf)


def _holds_counts(operand: torch.Tensor) -> bool:
    """Return whether the operand holds small integers, whose sums are exact.

    Perturbed, they would become other indices, and noise that excuses any result.
    """
    if operand.is_complex() or not torch.equal(operand, operand.round()):
        return False
    return bool(operand.abs().sum() < 2**24)


def _may_use_tf32(name: str, operand: Any) -> bool:
    on_tensor_cores = torch.is_tensor(operand) and operand.is_cuda and operand.dtype == torch.float32
    return on_tensor_cores and compat.modes.tf32_allowed(cudnn="conv" in name or "rnn" in name)


def _takes_noise(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if compat.tensors.is_zero_tensor(tensor):
        return False
    overlapping = any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (tensor.dtype in WIDER or tensor.dtype in WIDER.values()) and not overlapping

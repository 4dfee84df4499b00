"""Read and rearrange the elements of a tensor without torch."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from reprokit.model.tensors import Literal, Recorded, Scalar, Shape, Tensor, contiguous_strides, itemsize

if TYPE_CHECKING:
    from reprokit.protocol.store import Store

FORMATS = {"bool": "?", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I"}
FORMATS |= {"int64": "q", "uint64": "Q", "float16": "e", "bfloat16": "f", "float32": "f", "float64": "d"}
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
MAX_READ = 2**20  # elements; beyond this, plain Python is too slow


def offsets(shape: Shape, stride: Shape, start: int = 0) -> list[int]:
    """Return the storage position of each element, in row-major order."""
    found = [start]
    for size, step in zip(shape, stride, strict=True):
        found = [base + index * step for base in found for index in range(size)]
    return found


def indices(shape: Shape) -> list[Shape]:
    return list(itertools.product(*map(range, shape)))


def stored_values(tensor: Tensor, store: Store) -> list[Scalar] | None:
    if isinstance(tensor.data, Literal):
        return list(tensor.data.values)
    if not isinstance(tensor.data, Recorded) or tensor.stored > MAX_READ:
        return None
    raw, dtype = store.get(tensor.data.key), _COMPLEX_PARTS.get(tensor.dtype, tensor.dtype)
    if dtype not in FORMATS:
        return None
    if dtype == "bfloat16":  # the upper half of a float32
        raw = b"".join(b"\0\0" + raw[start : start + 2] for start in range(0, len(raw), 2))
    values = [value for (value,) in struct.iter_unpack(f"<{FORMATS[dtype]}", raw)]
    return list(map(complex, values[::2], values[1::2])) if tensor.dtype in _COMPLEX_PARTS else values


def elements(tensor: Tensor, store: Store) -> list[Scalar] | None:
    """Return the values that the view shows, in row-major order."""
    values = stored_values(tensor, store) if tensor.numel <= MAX_READ else None
    return None if values is None else [values[at] for at in offsets(tensor.shape, tensor.stride, tensor.offset)]


def shortest(value: Scalar, dtype: str) -> Scalar:
    """Return the value in the fewest digits that give the same number in this dtype: 89.2 for 89.19999694824219."""
    if isinstance(value, complex):
        part = _COMPLEX_PARTS[dtype]
        return complex(shortest(value.real, part), shortest(value.imag, part))
    if not isinstance(value, float) or not math.isfinite(value) or dtype == "float64":
        return value
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((short for short in candidates if _bits(short, dtype) == _bits(value, dtype)), value)


def _bits(value: float, dtype: str) -> int | None:
    try:
        bits = int.from_bytes(struct.pack(f"<{FORMATS[dtype]}", value), "little")
    except OverflowError:
        return None
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if dtype == "bfloat16" else bits


def similar_strides(tensor: Tensor, shape: Shape) -> Shape:
    """Return strides for a new shape that keep the order of the dimensions, their broadcasts and their gaps."""
    if tensor.contiguous:
        return contiguous_strides(shape)
    strides, old_step, new_step = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (tensor.stride[dim], tensor.shape[dim] > 1, -dim)):
        step = tensor.stride[dim]
        if step == 0 and tensor.shape[dim] > 1 and shape[dim] > 1:
            continue
        if step and tensor.shape[dim] > 1:
            if step < old_step:  # overlapping windows: only the old strides keep that
                return tensor.stride
            if step > old_step and shape[dim] > 1:
                new_step = new_step * 2 if step % old_step == 0 else new_step + 1
            old_step = step * tensor.shape[dim]
        strides[dim] = new_step
        new_step *= max(shape[dim], 1)
    return tuple(strides)


def rearranged(
    tensor: Tensor, store: Store, shape: Shape, stride: Shape, offset: int, start: Sequence[int] = ()
) -> Tensor:
    """Return a tensor with its own storage that holds the block of the old one beginning at `start`."""
    start = start or [0] * len(shape)
    # A planted value is what the failure needs, so it moves inside rather than being cut off.
    planted = {tuple(min(i, size - 1) for i, size in zip(index, shape, strict=True)): v for index, v in tensor.planted}
    new = replace(tensor, shape=shape, stride=stride, offset=offset, storage=None, planted=tuple(planted.items()))
    if not isinstance(tensor.data, Literal | Recorded):
        return new
    first = tensor.offset + sum(index * step for index, step in zip(start, tensor.stride, strict=True))
    # Whole rows move at once where both layouts allow it.
    run = shape[-1] if shape and stride[-1] == tensor.stride[-1] == 1 else 1
    outer = len(shape) - (run > 1)
    moves = zip(
        offsets(shape[:outer], tensor.stride[:outer], first),
        offsets(shape[:outer], stride[:outer], offset),
        strict=True,
    )
    if isinstance(tensor.data, Literal):
        values = [type(tensor.data.values[0])() if tensor.data.values else 0] * new.extent
        for source, target in moves if new.numel else ():
            values[target : target + run] = tensor.data.values[source : source + run]
        return replace(new, data=Literal(tuple(values)))
    size, old = itemsize(tensor.dtype), store.get(tensor.data.key)
    raw = bytearray(new.extent * size)
    for source, target in moves if new.numel else ():
        raw[target * size : (target + run) * size] = old[source * size : (source + run) * size]
    return replace(new, data=replace(tensor.data, key=store.put(memoryview(raw)), numel=new.extent, kept=None))

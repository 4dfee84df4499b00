"""Tensors as plain data: layout, and where the values come from."""

from __future__ import annotations

import math
from dataclasses import dataclass

Scalar = bool | int | float | complex
Shape = tuple[int, ...]
HALF_TYPES = ("float16", "bfloat16")
MAX_LITERAL = 64  # elements that a repro writes out


@dataclass(frozen=True)
class Recorded:
    """The bytes of a real storage, kept in the store. `low` and `high` span its finite values."""

    key: str
    numel: int
    low: float = 0
    high: float = 0
    kept: tuple[int, int] | None = None  # the stretch outside of which the reducer has put zeros


@dataclass(frozen=True)
class Literal:
    """Every element of the storage, written out."""

    values: tuple[Scalar, ...]


@dataclass(frozen=True)
class Random:
    """Seeded values: normal, or uniform in [low, high)."""

    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Filled:
    value: Scalar


Data = Recorded | Literal | Random | Filled


EXPORT_DIM, DUAL = "Dim", "make_dual"


@dataclass(frozen=True)
class Mark:
    """A call in torch._dynamo that marks a tensor, one of its `Dim`s for torch.export, or that it has a tangent."""

    function: str
    dim: int | None
    arguments: str = ""


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    stride: Shape
    dtype: str
    device: str
    data: Data
    offset: int = 0
    planted: tuple[tuple[Shape, Scalar], ...] = ()  # (index, value), written over the data
    storage: str | None = None  # tensors of one call with the same label view the same memory
    identity: str | None = None  # tensors of one call with the same label are one object
    requires_grad: bool = False
    parameter: bool = False
    leaf: bool = True  # False where the graph mutates a tensor that requires grad
    conjugate: bool = False
    dynamic_dims: Shape = ()
    static: bool = False  # keeps its sizes under dynamic=True, as a module's buffer does
    marks: tuple[Mark, ...] = ()

    @property
    def is_dual(self) -> bool:
        return any(mark.function == DUAL for mark in self.marks)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements of storage that the view needs, its offset included."""
        if not self.numel:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @property
    def stored(self) -> int:
        """Elements in its storage."""
        if isinstance(self.data, Recorded):
            return self.data.numel
        return len(self.data.values) if isinstance(self.data, Literal) else self.extent

    @property
    def contiguous(self) -> bool:
        return self.stride == contiguous_strides(self.shape)

    @property
    def floating(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def itemsize(dtype: str) -> int:
    """Bytes an element, from the bit count in names like int64, bfloat16 and float8_e5m2."""
    bits = "".join(filter(str.isdigit, dtype.split("_")[0]))
    return max(int(bits or 8) // 8, 1)

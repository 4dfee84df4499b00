"""Live tensors into the store, and back."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.tensors import Recorded, Tensor, contiguous_strides
from reprokit.protocol.store import Store, key_of
from reprokit.recorder.values.subclasses import inner_tensors
from reprokit.recorder.values.transfers import moved, staged

# A small view of a large storage, such as a batch of a data set, keeps this many elements around it at most.
_SLACK = 4096
_ALIGNMENT = 256
LARGE_TENSOR = 2**20  # bytes
_MEMORY = ctypes.c_char * 2**48  # one type for all sizes, since only the collector frees a type
_ROW = 1021  # odd, so that a bit which flips in every element still shows
FREED = "a tensor whose storage was freed"
_PIECE = 2**23  # bytes. The device needs room for a few of these.
_FACTORS = hashlib.shake_128().digest(8 * 1024)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: Any) -> str:
    return str(device).removesuffix(":0")


def unsupported_kind(tensor: torch.Tensor) -> str | None:
    """Name the kind of a tensor that is not plain, dense memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"the tensor subclass {type(tensor).__name__}"
    if tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return f"a {'nested' if tensor.is_nested else 'quantized' if tensor.is_quantized else 'meta'} tensor"
    if tensor.layout != torch.strided:
        return f"a tensor with layout {tensor.layout}"
    if compat.tensors.is_transformed(tensor):
        return "a tensor inside a torch.func transform"
    return FREED if compat.tensors.is_freed(tensor) else None


def unrecordable_kind(tensor: torch.Tensor) -> str | None:
    """Name the kind of a tensor that cannot be put together from plain ones either."""
    if compat.distributed.is_pending(tensor) or compat.tensors.sparse_parts(tensor):
        return None
    kinds = map(unsupported_kind, inner_tensors(tensor).values())
    return next((kind for kind in kinds if kind not in (None, FREED)), None)


def record(tensor: torch.Tensor, store: Store) -> Recorded:
    """Save the elements in row-major order."""
    if unsupported_kind(tensor) == FREED:
        raise Unsupported(f"{FREED} is not supported")
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    if flat.is_cpu or flat.nbytes < LARGE_TENSOR:
        flat = flat.cpu()
        key = store.put(bytes_of(flat))
    else:  # what the store has already, such as an unchanged weight, need not leave the device
        key = store.put_as(key_on_the_device(flat), map(bytes_of, staged(flat, flat.is_cuda)))
    return Recorded(key, flat.numel(), *_finite_range(flat))


def _pieces(flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return flat.split(_PIECE // flat.element_size())


def key_on_the_device(flat: torch.Tensor) -> str:
    """Return a key for the content, for which only a 500th of it goes to the host.

    Each row of 32-bit words is summed with random 64-bit factors. Two rows that differ agree once in 2**33 at worst.
    """
    factors = torch.frombuffer(bytearray(_FACTORS), dtype=torch.int64).to(flat.device)
    data, row = flat.view(torch.uint8), 4 * len(factors)
    whole, sums = len(data) // row * row, []
    for piece in _pieces(data[:whole]):
        words = (piece.clone() if piece.storage_offset() % 4 else piece).view(torch.int32)
        sums.append((words.view(-1, len(factors)) * factors).sum(1).view(torch.uint8))
    condensed = torch.cat([*sums, data[whole:]]).cpu()
    return key_of(b"%d " % len(data) + bytes_of(condensed))


def bytes_of(flat: torch.Tensor) -> bytes | memoryview:
    """Return the memory of a contiguous tensor on the CPU, which the caller must keep alive."""
    return memoryview(_MEMORY.from_address(flat.data_ptr()))[: flat.nbytes] if flat.numel() else b""


def _finite_range(flat: torch.Tensor) -> tuple[float, float]:
    if not flat.numel() or flat.is_complex():
        return 0, 0
    try:
        low, high = torch.aminmax(flat)
        if not (low.isfinite() and high.isfinite()):
            ends = (end for piece in _pieces(flat) for end in torch.aminmax(piece.nan_to_num(0, 0, 0)))
            low, high = torch.aminmax(torch.stack(list(ends)))
    except RuntimeError:  # dtypes such as float8 have no kernel for it
        return 0, 0
    return (low.item(), high.item()) if flat.is_floating_point() else (int(low), int(high))


def load(store: Store, key: str, dtype: str) -> torch.Tensor:
    path, kind = store.path(key), getattr(torch, dtype)
    numel = path.stat().st_size // kind.itemsize
    return torch.from_file(str(path), shared=False, size=numel, dtype=kind) if numel else torch.empty(0, dtype=kind)


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of all its storage."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def span_of(tensor: torch.Tensor) -> int:
    """Return the number of elements from its first in memory to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few sums, on the tensor's device, that change whenever its memory does or is rearranged.

    A version counter would not do: inference tensors have none, and a kernel need not raise one.
    """
    return checksum_of_bytes(tensor.untyped_storage(), place_in_storage(tensor))


def place_in_storage(tensor: torch.Tensor) -> slice:
    """Return the bytes that it spans, from the start of a word."""
    size, start = tensor.element_size(), tensor.storage_offset()
    return slice(start * size // 4 * 4, (start + span_of(tensor)) * size if tensor.numel() else 0)


def checksum_of_bytes(storage: torch.UntypedStorage, part: slice) -> torch.Tensor:
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[part]
    if not (whole := len(data) // (4 * _ROW) * 4 * _ROW):
        return data.clone()
    rows = data[:whole].view(torch.int32).view(-1, _ROW)
    return torch.cat([*(rows.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)), data[whole:]])


def freeze(tensor: torch.Tensor, store: Store) -> Tensor:
    """The values alone, whatever the layout."""
    shape = tuple(tensor.shape)
    return Tensor(shape, contiguous_strides(shape), dtype_name(tensor.dtype), "cpu", record(tensor, store))


def thaw(frozen: Tensor, store: Store) -> torch.Tensor:
    assert isinstance(frozen.data, Recorded)
    return load(store, frozen.data.key, frozen.dtype).view(frozen.shape)


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps and overlaps."""
    stored = storage_of(tensor).clone()
    copy = tensor.new_empty(0).set_(stored.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.conj() if tensor.is_conj() else copy


def copy_unless_differentiable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.requires_grad or unsupported_kind(tensor) else copy_with_layout(tensor)


@dataclass
class StoredData:
    """Stands for a repro's inputs.pt, so that a query need not write one."""

    store: Store
    is_resized: bool = False  # which a mapping cannot be

    def __getitem__(self, name: str) -> torch.Tensor | _Mapped:
        tensor = load(self.store, *name.split("."))
        return _Mapped(tensor) if tensor.nbytes >= LARGE_TENSOR and not self.is_resized else tensor


@dataclass
class _Mapped:
    """A private mapping of a file is as good as a copy, and all runs and workers share the pages they only read."""

    tensor: torch.Tensor

    def view(self, shape: tuple[int, ...]) -> _Mapped:
        return _Mapped(self.tensor.new_empty(0).set_(self.tensor.untyped_storage(), 0, shape))

    def to(self, device: str, copy: bool) -> torch.Tensor:
        return moved(self.tensor, device)


@dataclass
class _Window:
    label: str
    start: int
    end: int
    owner: torch.Tensor  # held so that its storage's address is not used again
    data: Recorded | None = None


class Snapshots:
    """Records tensors with their layout, and keeps what they share."""

    def __init__(self, store: Store, prefix: str = "") -> None:
        self._store, self._prefix = store, prefix
        self._windows: dict[tuple[int, torch.dtype], list[_Window]] = {}
        self._objects: dict[int, tuple[str, torch.Tensor]] = {}
        self._labels = 0

    def expect(self, values: Iterable[Any]) -> None:
        """Announce tensors that belong together, so that views of one storage get one window."""
        with compat.modes.unobserved():
            for tensor in (value for value in values if isinstance(value, torch.Tensor)):
                for inner in (inner for inner in inner_tensors(tensor).values() if not unsupported_kind(inner)):
                    self._window(inner)

    def take(self, tensor: torch.Tensor) -> Tensor:
        with compat.modes.unobserved():
            if compat.distributed.is_pending(tensor):
                return replace(self.take(compat.distributed.awaited(tensor)), requires_grad=tensor.requires_grad)
            if kind := unsupported_kind(tensor):
                raise Unsupported(f"{kind} is not supported")
            if tensor.is_neg():
                return self.take(tensor.resolve_neg())
            window = self._window(tensor)
            if window.data is None:
                flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                flat.set_(tensor.untyped_storage(), window.start, (window.end - window.start,))
                window.data = record(flat, self._store)
            identity, _ = self._objects.setdefault(id(tensor), (f"{self._prefix}t{len(self._objects)}", tensor))
            return Tensor(
                tuple(tensor.shape),
                tuple(tensor.stride()),
                dtype_name(tensor.dtype),
                device_name(tensor.device),
                window.data,
                offset=tensor.storage_offset() - window.start,
                storage=window.label,
                identity=identity,
                requires_grad=tensor.requires_grad,
                parameter=isinstance(tensor, torch.nn.Parameter),
                leaf=tensor.is_leaf,
                conjugate=tensor.is_conj(),
                marks=compat.marks.marks_of(tensor),
            )

    def _window(self, tensor: torch.Tensor) -> _Window:
        total = tensor.untyped_storage().nbytes() // tensor.element_size()
        start = tensor.storage_offset()
        end = start + span_of(tensor)
        if total <= 2 * (end - start) + _SLACK:
            start, end = 0, total
        start -= start % _ALIGNMENT
        windows = self._windows.setdefault((compat.tensors.storage_id(tensor), tensor.dtype), [])
        for window in windows:
            if window.data is None:
                window.start, window.end = min(window.start, start), max(window.end, end)
            if window.start <= start and end <= window.end:
                return window
        self._labels += 1
        windows.append(_Window(f"{self._prefix}s{self._labels}", start, end, tensor))
        return windows[-1]

"""Run a program in float64, whatever dtypes it names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from reprokit import compat
from reprokit.recorder.values.observe import tensors_in
from reprokit.recorder.values.snapshot import storage_of

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class _Float64(TorchFunctionMode):
    def __init__(self, narrow: list[torch.Tensor]) -> None:
        super().__init__()
        self._narrow = {id(tensor) for tensor in narrow if tensor.dtype in WIDER}

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(WIDER[tensor.dtype]) if id(tensor) in self._narrow else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._narrow:
            args, kwargs = compat.tree_map_only(torch.Tensor, self._widened, (args, kwargs))
        if func in _CASTS:
            func = torch.Tensor.double
        elif func is not torch.Tensor.view:  # there a dtype names a bit pattern
            args, kwargs = compat.tree_map_only(torch.dtype, lambda dtype: WIDER.get(dtype, dtype), (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def float64_ops(narrow: list[torch.Tensor]) -> Iterator[None]:
    """Run ops in float64 inside this context. The `narrow` tensors are widened each time that an op reads them."""
    with default_dtype(torch.float64), _Float64(narrow):
        yield


def widen_in_place(args: Any) -> Any:
    """Turn the tensors of fresh arguments to float64, keeping their layout and what they share."""
    sharing: dict[int, list[torch.Tensor]] = {}
    for tensor in tensors_in("", args).values():
        if tensor.dtype in WIDER:
            sharing.setdefault(compat.tensors.storage_id(tensor), []).append(tensor)
    for first, *others in sharing.values():  # a storage at a time, so that the old one is freed
        buffer = storage_of(first).to(WIDER[first.dtype])
        for tensor in (first, *others):
            wide = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            tensor.data = wide.conj() if tensor.is_conj() else wide
    return args

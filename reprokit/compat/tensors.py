"""Versions and storages of tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises with each in-place change. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_freed(tensor: torch.Tensor) -> bool:
    """Tell whether a dense tensor's storage was resized to less than it views. Reading it would crash."""
    if not tensor.numel():
        return False
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool((last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes())


def is_zero_tensor(value: Any) -> bool:
    """Tell whether this is one of forward-mode AD's zeros, which have no memory for a kernel to read."""
    return isinstance(value, torch.Tensor) and bool(value._is_zerotensor())


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def use_expandable_segments() -> None:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is a wrapper that only means something inside vmap, grad or jvp."""
    functorch = torch._C._functorch
    return bool(functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def without_level(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    """Return a tensor as it is outside one transform, and the dimension that vmap maps over."""
    functorch = torch._C._functorch
    if functorch.maybe_get_level(tensor) != level:
        return tensor, None
    return functorch.get_unwrapped(tensor), functorch.maybe_get_bdim(tensor) if functorch.is_batchedtensor(
        tensor
    ) else None


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def storage_use_count(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def is_wrapper_subclass(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and bool(is_traceable_wrapper_subclass(value))


def jagged_parts(tensor: Any) -> dict[str, Any]:
    """Return the arguments of torch.nested.nested_tensor_from_jagged that make this tensor."""
    parts = {"values": tensor._values.detach(), "offsets": tensor._offsets, "lengths": tensor._lengths}
    parts |= {"min_seqlen": tensor._maybe_min_seqlen, "max_seqlen": tensor._maybe_max_seqlen}
    parts |= {"jagged_dim": tensor._ragged_idx} if tensor._ragged_idx != 1 else {}
    return {name: part for name, part in parts.items() if part is not None}


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the indices and the values of a sparse tensor, or nothing for another."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return ()
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values().detach()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()
    return ()


def is_of_a_weight(tensor: torch.Tensor) -> bool:
    """Tell whether it is a parameter, or a view of one."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)

"""Versions and storages of tensors."""

from __future__ import annotations

import torch


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises with each in-place change. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is a wrapper that only means something inside vmap, grad or jvp."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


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

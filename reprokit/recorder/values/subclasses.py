"""Traceable tensor subclasses, as the plain tensors inside them and the call that puts those together again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from reprokit import compat
from reprokit.model.graph import Build, Subclass

_DTENSOR = "torch.distributed.tensor"


def is_traceable(value: Any) -> bool:
    return compat.tensors.is_wrapper_subclass(value) and not compat.distributed.is_pending(value)


def inner_tensors(tensor: torch.Tensor, path: str = "") -> dict[str, torch.Tensor]:
    """Return the plain tensors that hold its data, each by the expression that reaches it."""
    if not is_traceable(tensor):
        return {path: tensor}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    found = (inner_tensors(part, f"{path}.{name}") for name, part in parts.items() if torch.is_tensor(part))
    return {inner_path: inner for each in found for inner_path, inner in each.items()}


def values_of(tensor: torch.Tensor) -> tuple[str, torch.Tensor] | None:
    """Return the one inner tensor that has floating values with its path, if there is just one."""
    floating = [item for item in inner_tensors(tensor).items() if item[1].is_floating_point() and item[1].numel()]
    return floating[0] if len(floating) == 1 and floating[0][0].count(".") == 1 else None


def with_values(like: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a tensor of the same class and structure that holds these values."""
    if not (found := is_traceable(like) and values_of(like)):
        return values.to(like)
    names, context = like.detach().__tensor_flatten__()
    parts = {**{name: getattr(like, name) for name in names}, found[0][1:]: values.to(found[1])}
    return type(like).__tensor_unflatten__(parts, context, like.shape, like.stride())


def structure_of(tensor: torch.Tensor) -> Any:
    """Return something that is equal for two tensors whose inner values mean the same."""
    return (type(tensor), getattr(tensor, "placements", None)) if is_traceable(tensor) else None


def as_subclass(tensor: torch.Tensor, data: Callable[[Any], Any]) -> Subclass:
    """Describe a tensor. `data` describes what it is made of: tensors, its class and its metadata."""
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts = {name: part.detach() if getattr(part, "requires_grad", False) else part for name, part in parts.items()}
    if compat.distributed.is_dtensor(tensor):
        made = _from_local(tensor, next(iter(parts.values())), data)
    elif tensor.is_nested:
        made = Build("torch.nested.nested_tensor_from_jagged", (), data(compat.tensors.jagged_parts(tensor)))
        made = Build(".detach", (made,))  # else it is a view of its values
    else:
        made = Build(".__tensor_unflatten__", data((type(tensor), parts, context, tensor.shape, tensor.stride())))
    if isinstance(tensor, torch.nn.Parameter):
        made = Build("torch.nn.Parameter", (made,), {} if tensor.requires_grad else {"requires_grad": False})
    elif tensor.requires_grad:
        made = Build(".requires_grad_", (made,))
    return Subclass(made.callee, made.args, made.kwargs)


def _from_local(tensor: Any, local: torch.Tensor, data: Callable[[Any], Any]) -> Build:
    arguments = data((local, tensor.device_mesh, list(tensor.placements)))
    return Build(f"{_DTENSOR}.DTensor.from_local", arguments, data({"shape": tensor.shape, "stride": tensor.stride()}))


def placement_as_data(placement: Any) -> Build | None:
    kind = type(placement).__name__
    if kind == "_StridedShard":
        how = {"split_factor": placement.split_factor}
        return Build(f"{_DTENSOR}.placement_types.{kind}", (placement.dim,), how)
    fields = {"Shard": ("dim",), "Replicate": (), "Partial": ("reduce_op",)}.get(kind)
    return None if fields is None else Build(f"{_DTENSOR}.{kind}", tuple(getattr(placement, name) for name in fields))


def _is_dense(value: Any) -> bool:
    """Other layouts have kernels of their own for composite ops."""
    return not torch.is_tensor(value) or (value.layout == torch.strided and not (value.is_nested or value.is_quantized))


class PlainTensorMode(compat.TorchDispatchMode):
    """A mode whose `dispatch` sees the ops that run kernels: none on a subclass, and none that is made of others."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.fakes.is_faking():  # DTensor works out shapes so
            return func(*args, **(kwargs or {}))
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            if not (compat.operators.is_higher_order(func) or func.namespace == "prim"):
                return NotImplemented
            return func(*args, **(kwargs or {}))
        if (kernel := compat.operators.composite_kernel(func)) and all(map(_is_dense, compat.tree_leaves(args))):
            with self:
                return kernel(*args, **(kwargs or {}))
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

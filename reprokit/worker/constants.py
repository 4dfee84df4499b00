"""Live Python values as the plain data that a case holds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.nn.attention import SDPBackend

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Build, Code, Device
from reprokit.recorder.values.snapshot import device_name
from reprokit.recorder.values.subclasses import as_subclass, is_traceable, placement_as_data


def refuse(value: Any) -> Any:
    raise Unsupported(f"a value of type {type(value).__name__} is not supported")


def to_data(value: Any, tensor: Callable[[Any], Any] = refuse, other: Callable[[Any], Any] = refuse) -> Any:
    # A nested function that called itself would be a cycle, and keep the program's tensors until a collection.
    convert = partial(to_data, tensor=tensor, other=other)
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, str):
        return value
    if isinstance(value, torch.Tensor):
        return as_subclass(value, convert) if is_traceable(value) else tensor(value)
    if kind in (tuple, list, immutable_list):
        return (tuple if kind is tuple else list)(map(convert, value))
    if kind in (dict, immutable_dict) and all(type(key) in (str, int, bool, type(None)) for key in value):
        return {key: convert(entry) for key, entry in value.items()}
    if kind is slice:
        return slice(convert(value.start), convert(value.stop), convert(value.step))
    if kind is torch.Size:
        return Build("torch.Size", (list(map(convert, value)),))
    if kind in (set, frozenset):
        return Build(kind.__name__, (list(map(convert, sorted(value, key=repr))),))
    if kind is torch.device:
        return Device(device_name(value))
    if kind is SDPBackend:
        return Code(f"torch.nn.attention.SDPBackend.{value.name}")
    if value is ... or kind in (torch.dtype, torch.layout, torch.memory_format, range, bytes):
        return Code("..." if value is ... else repr(value))
    return (placement_as_data(value) if compat.distributed.is_placement(value) else None) or other(value)

"""Live Python values as the plain data that a case holds."""

from __future__ import annotations

from collections.abc import Callable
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
    def convert(item: Any) -> Any:
        kind = type(item)
        if item is None or kind in (bool, int, float, complex, str):
            return item
        if isinstance(item, torch.Tensor):
            return as_subclass(item, convert) if is_traceable(item) else tensor(item)
        if kind in (tuple, list, immutable_list):
            return (tuple if kind is tuple else list)(map(convert, item))
        if kind in (dict, immutable_dict) and all(type(key) in (str, int, bool, type(None)) for key in item):
            return {key: convert(entry) for key, entry in item.items()}
        if kind is slice:
            return slice(convert(item.start), convert(item.stop), convert(item.step))
        if kind is torch.Size:
            return Build("torch.Size", (list(map(convert, item)),))
        if kind in (set, frozenset):
            return Build(kind.__name__, (list(map(convert, sorted(item, key=repr))),))
        if kind is torch.device:
            return Device(device_name(item))
        if kind is SDPBackend:
            return Code(f"torch.nn.attention.SDPBackend.{item.name}")
        if item is ... or kind in (torch.dtype, torch.layout, torch.memory_format, range, bytes):
            return Code("..." if item is ... else repr(item))
        return (placement_as_data(item) if compat.distributed.is_placement(item) else None) or other(item)

    return convert(value)

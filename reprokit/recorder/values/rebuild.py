"""What a snapshot's pickle calls when it is opened. Stored recordings hold these names."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


class LeftOut:
    """Stands for an object that a snapshot cannot hold. A replay that uses it fails, and then proves nothing."""


@dataclass(frozen=True)
class Export:
    """How a model was exported. A snapshot of a call holds this, so that a replay can export it again."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    inductor_configs: dict[str, Any] | None = None  # not None for AOTInductor


@functools.cache
def local_module(name: str, file: str | None, package: str | None) -> types.ModuleType:
    """Make an empty module in the place of one of the user's. Loading a snapshot fills it."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update({"__file__": file} if file else {}, __package__=package)
    return module


def made_again(make: Callable[..., Any], arguments: Any, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    """Make a sparse tensor, or one of a subclass, from plain ones."""
    tensor = make(*arguments).detach()
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def sparse_tensor(parts: Any, shape: Any, layout: torch.layout, is_coalesced: bool) -> torch.Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=is_coalesced)
    return torch.sparse_compressed_tensor(*parts, shape, layout=layout)


def _compiled_by(compiler: Any, inner: Any) -> Any:
    return compiler(inner)

"""Turn Dynamo's node for a user's Triton kernel back into the launch that a person writes."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.graph import LAUNCH, Build, Code
from reprokit.worker.constants import to_data

_GRID_BY_CONFIG = "(lambda names, grids: lambda meta: grids[tuple(meta[name] for name in names)])"


def launch(given: dict[str, Any], name_of: Callable[[Any], str]) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Return the target, args and kwargs of the launch that replaces Dynamo's node, whose kwargs are `given`."""
    if given.get("tma_descriptor_metadata"):
        raise Unsupported("a Triton kernel that takes a TMA descriptor is not supported")
    kernel, constants = compat.graphs.triton_launch(given)
    function = _layers(kernel)[-1]
    values = {**given["kwargs"], **to_data(constants, other=_constant)}
    kwargs = {name: values[name] for name in kernel.arg_names if name in values} | values
    configs = getattr(kernel, "configs", [])
    # Dynamo makes an autotuner of its own for options such as num_warps, and for what heuristics give.
    if configs and not any(hasattr(layer, "configs") for layer in _layers(_as_decorated(function) or kernel)):
        if len(configs) > 1:
            raise Unsupported("a Triton kernel that is autotuned other than by a decorator is not supported")
        kwargs |= {**configs[0].kwargs, "num_warps": configs[0].num_warps, "num_stages": configs[0].num_stages}
    return f"{name_of(function)}.{LAUNCH}", (_grid(given["grid"], configs),), kwargs


def _layers(kernel: Any) -> list[Any]:
    """Return the autotuners and heuristics around a JIT function, then that function and its Python function."""
    return [kernel, *_layers(kernel.fn)] if hasattr(kernel, "fn") else [kernel]


def _as_decorated(function: types.FunctionType) -> Any:
    held = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return held if _layers(held)[-1] is function else None


def _constant(value: Any) -> Any:
    if type(value).__name__ == "dtype" and type(value).__module__.startswith("triton"):
        return Code(repr(value))
    raise Unsupported(f"a {type(value).__name__} as the argument of a Triton kernel is not supported")


def _grid(grids: list[Any], configs: list[Any]) -> Any:
    if len({repr(grid) for grid in grids}) == 1:
        return tuple(grids[0])
    names = [name for name in configs[0].kwargs if len({repr(config.kwargs[name]) for config in configs}) > 1]
    by_values = {tuple(c.kwargs[name] for name in names): tuple(grid) for c, grid in zip(configs, grids, strict=True)}
    return Build(_GRID_BY_CONFIG, (names, by_values))

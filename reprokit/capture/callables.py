"""Find the name by which a repro calls a function from a graph or a trace."""

from __future__ import annotations

import builtins
import importlib
import math
import operator
import re
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.origins import is_outside_torch
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Device, Node

# In order of preference, where one function has several names.
_PUBLIC_MODULES = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch.amp")
_REFLECTED = {"__rsub__": "sub", "__rtruediv__": "truediv", "__rdiv__": "truediv", "__rpow__": "pow"}
_REFLECTED |= {"__rfloordiv__": "floordiv", "__rmod__": "mod", "__rmatmul__": "matmul"}


@cache
def _public_names() -> dict[int, str]:
    names: dict[int, str] = {}
    modules = [(f"{name}.", importlib.import_module(name)) for name in _PUBLIC_MODULES]
    for prefix, module in [*modules, ("operator.", operator), ("math.", math), ("", builtins)]:
        for name, value in sorted(vars(module).items(), key=lambda item: item[0].startswith("_")):
            if callable(value) and not (name.startswith("__") or is_outside_torch(value)):  # a patch has its own name
                names.setdefault(id(value), prefix + name)
    return names


def torch_path(func: Any) -> str | None:
    """Return the dotted path of something in torch, `operator`, `math` or the builtins."""
    if path := compat.operators.operator_path(func) or _public_names().get(id(func)):
        return path
    name = getattr(func, "__name__", "")
    if type(func) is types.FunctionType and is_outside_torch(func):
        return None
    if name and getattr(torch.Tensor, name, None) is func:
        return f".{name}"
    module = getattr(func, "__module__", None) or ""
    if module.partition(".")[0] == "torch":
        for path in (getattr(func, "__qualname__", name), name):
            if reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module)) is func:
                return f"{module}.{path}"
    return None


def target_of(func: Any, reference: Callable[[Any], str] | None = None) -> str:
    if compat.graphs.fetches_an_object(func):
        raise Unsupported("its graph uses a stream or another object that Dynamo keeps outside it")
    if path := torch_path(func):
        return path
    if name := compat.graphs.numpy_function_in(func):
        raise Unsupported(f"NumPy's {name} inside a graph is not supported")
    if reference is None:
        raise Unsupported(f"the function {getattr(func, '__name__', func)} is not supported")
    return reference(func)


def normalised(node: Node) -> Node:
    """Return the node with operators as a person writes them, and devices as Device so that a case can be moved."""
    if node.target.startswith(".__"):
        if node.op in _REFLECTED:
            node = replace(node, target=f"operator.{_REFLECTED[node.op]}", args=node.args[::-1])
        elif (symbol := getattr(operator, node.op, None)) and not node.kwargs:
            node = replace(node, target=_public_names()[id(symbol)])
    if node.target == "torch._refs.tensor":  # Dynamo writes that for symbolic data, and cannot trace it
        node = replace(node, target="torch.tensor")
    if node.target in (".cuda", ".cpu") and len(node.args) == 1 and not node.kwargs:
        return replace(node, target=".to", args=(*node.args, Device(node.op)))

    def device(value: Any) -> Any:
        is_device = isinstance(value, str) and re.fullmatch(r"cpu|cuda(:\d+)?", value)
        return Device(value.removesuffix(":0")) if is_device else value

    args = tuple(map(device, node.args)) if node.target == ".to" else node.args
    return replace(node, args=args, kwargs={k: device(v) if k == "device" else v for k, v in node.kwargs.items()})

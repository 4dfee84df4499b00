"""Torch's objects that do not pickle, or that would bring the compiler's state along."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import torch

from reprokit.compat.operators import operator_path


def compiled_inside(value: Any) -> Any:
    """Return the function or module that torch.compile has wrapped in this one, if it has."""
    kind = type(value)
    if kind is types.FunctionType and vars(value).get("_torchdynamo_wrapper_id") == id(value):
        return None if vars(value).get("_torchdynamo_disable") else vars(value)["_torchdynamo_orig_callable"]
    is_module = issubclass(kind, torch._dynamo.eval_frame.OptimizedModule)
    if is_module and not isinstance(value.dynamo_ctx, torch._dynamo.eval_frame.DisableContext):
        return value._orig_mod
    return None


def disabled_inside(value: Any) -> Any:
    """Return the function or module that torch.compiler.disable has wrapped in this one, if it has."""
    kind = type(value)
    if kind is types.FunctionType and vars(value).get("_torchdynamo_wrapper_id") == id(value):
        return vars(value)["_torchdynamo_orig_callable"] if vars(value).get("_torchdynamo_disable") else None
    is_module = issubclass(kind, torch._dynamo.eval_frame.OptimizedModule)
    return value._orig_mod if is_module and compiled_inside(value) is None else None


def reduce_torch_object(value: Any) -> Any:
    """Return what pickle is to make of this value, or None if nothing special is needed."""
    kind = type(value)
    if (inner := disabled_inside(value)) is not None:
        return _disabled, (inner,)
    if kind is torch._library.custom_ops.CustomOpDef:
        return _custom_op, (value._qualname,)
    if str(kind.__module__).startswith("torch.") and not issubclass(kind, type) and (path := operator_path(value)):
        return _operator, (path,)
    if kind is torch._ops._OpNamespace or value is torch.ops:
        return _operator, (value.__name__,)
    if kind.__name__ == "JITFunction" and str(kind.__module__).startswith("triton."):
        return sys.modules["triton"].jit, (value.fn,)
    return None


def _disabled(value: Any) -> Any:
    return torch.compiler.disable(value)


def _custom_op(name: str) -> Any:
    return torch._library.custom_ops.OPDEFS[name]


def _operator(path: str) -> Any:
    return functools.reduce(getattr, path.split(".")[1:], torch)

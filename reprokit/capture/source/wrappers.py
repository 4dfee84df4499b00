"""Whose code a function holds, also where torch has wrapped it, and how torch made that wrapper."""

from __future__ import annotations

import ast
import functools
import inspect
import types
from typing import Any
from unittest import mock

from reprokit.capture.source.project import closure_of, find_function
from reprokit.compat.static import is_a
from reprokit.model.origins import is_basic

_USED_BY_TORCH = ("torchgen", "functorch", "typing_extensions", "sympy", "numpy", "triton", "tqdm", "optree")
_DEPTH = 3  # of wrappers


def home_of(value: Any, depth: int = _DEPTH) -> str | None:
    """Return the module outside torch and Python whose code a callable holds, if there is one."""
    kind = type(value)
    inner: list[Any] = []
    if kind is types.FunctionType:
        name, inner = value.__globals__.get("__name__"), list(closure_of(value).values()) if value.__closure__ else []
    elif kind is functools.partial:
        name, inner = "", [value.func, *value.args, *value.keywords.values()]
    elif kind in (types.MethodType, staticmethod, classmethod, property):
        name, inner = "", [value.fget if kind is property else value.__func__]
    elif is_a(value, mock.NonCallableMock):
        return mock.__name__
    else:
        name = vars(value if is_a(value, type) else kind).get("__module__") if callable(value) else ""
    if type(name) is str and not is_basic(name, "", *_USED_BY_TORCH) and not name.startswith("namedtuple_"):
        return name
    if not depth or str(name).startswith("reprokit"):
        return None
    return next(filter(None, (home_of(each, depth - 1) for each in inner if not is_a(each, type))), None)


def is_outside_torch(value: Any) -> bool:
    return home_of(value) is not None


def stands_in_for_torch(value: Any) -> bool:
    """Tell whether a function from outside torch bears the name of one of torch's, as `functools.wraps` gives it."""
    is_named_so = type(value) is types.FunctionType and str(value.__module__).partition(".")[0] == "torch"
    return is_named_so and home_of(value, depth=0) is not None


def own_function(value: Any) -> Any:
    """Look through decorators, but not through a patch to the function of torch's that it stands in for."""

    def wraps_torch(outer: Any) -> bool:
        return is_outside_torch(outer) and not is_outside_torch(outer.__wrapped__)

    return inspect.unwrap(value, stop=wraps_torch)


def factory_of(function: Any) -> tuple[types.FunctionType, dict[str, Any]] | None:
    """Return the function of torch's that makes this closure, such as `make_pointwise`, and the arguments for it."""
    if type(function) is not types.FunctionType or not function.__globals__.get("__name__", "").startswith("torch."):
        return None
    code, cells = function.__code__, closure_of(function)
    functions = (each for each in function.__globals__.values() if type(each) is types.FunctionType)
    factory = next((each for each in functions if any(own is code for own in each.__code__.co_consts)), None)
    if factory is None or ast.unparse(find_function(factory.__code__)).split()[-2:] != ["return", code.co_name]:
        return None
    defaults = {name: each.default for name, each in inspect.signature(factory).parameters.items()}
    required = {name for name, default in defaults.items() if default is inspect.Parameter.empty}
    if not required <= cells.keys() <= defaults.keys():
        return None
    return factory, {name: value for name, value in cells.items() if value is not defaults[name]}

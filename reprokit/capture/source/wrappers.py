"""What stands behind a wrapper: the function inside it, and the call of torch's that made it."""

from __future__ import annotations

import ast
import inspect
import types
from typing import Any

from reprokit.capture.source.project import find_function
from reprokit.compat.origins import home_of, is_outside_torch
from reprokit.compat.static import closure_of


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

"""Whether a file or a callable holds code from outside torch. `model/origins.py` tells a package's from the user's."""

from __future__ import annotations

import functools
import types
from typing import Any
from unittest import mock

from reprokit.compat.paths import TORCH_FOLDER
from reprokit.compat.static import closure_of, is_a
from reprokit.model.origins import is_basic
from reprokit.protocol.environment import PACKAGE_FOLDER

_USED_BY_TORCH = ("torchgen", "functorch", "typing_extensions", "sympy", "numpy", "triton", "tqdm", "optree")
_DEPTH = 3  # of wrappers


def is_torchs_or_ours(file: str) -> bool:
    return file.startswith((TORCH_FOLDER, PACKAGE_FOLDER))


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

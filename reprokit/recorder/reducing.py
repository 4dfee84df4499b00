"""Say how pickle is to make an object again, without asking the object.

A `__getstate__` or a `__reduce__` may change what it is called on, and the program would never have called it.
"""

from __future__ import annotations

import enum
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.static import contents, namespace, native_base, slots
from reprokit.model.origins import is_basic
from reprokit.recorder.values.rebuild import LeftOut, blank, fill

# All that pickle, and the `__reduce__` of Python's and torch's own classes, look up on an object.
_HOOKS = frozenset(
    """__reduce_ex__ __reduce__ __getstate__ __getnewargs_ex__ __getnewargs__ __getattribute__ __getattr__ __class__
    __iter__ __len__ __getitem__ items keys getstate""".split()  # noqa: SIM905
)
_SCALARS = (str, bytes, int, float, complex)


def is_trusted(kind: type) -> bool:
    return is_basic(str(kind.__module__), "numpy", "sympy")  # a Dim holds singletons of SymPy's


def has_foreign_hooks(kind: type) -> bool:
    """Tell whether pickling such an object would run code of the user's, or of a library's."""
    return any(not is_trusted(base) and not _HOOKS.isdisjoint(vars(base)) for base in kind.__mro__)


def reduce_by_layout(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    base: Any = native_base(kind)
    if issubclass(kind, enum.Enum):
        return kind, (namespace(value)["_value_"],)
    new: tuple[Any, ...]
    if base in _SCALARS:
        new, initial = base.__getnewargs__(value), ()
    elif base in (tuple, frozenset):
        new, initial = (list(contents(value)),), ()
    elif (initial := _arguments_of_init(value, base)) is not None:  # type: ignore[assignment]
        new = ()
    else:
        return LeftOut, ()
    attributes = compat.modules.state_to_copy(value) if issubclass(kind, torch.nn.Module) else dict(namespace(value))
    return blank, (kind, *new), (initial, attributes, slots(value)), None, None, fill


def _arguments_of_init(value: Any, base: Any) -> tuple[Any, ...] | None:
    if base in (object, types.SimpleNamespace):
        return ()
    if base in (dict, OrderedDict, list, set):
        return (contents(value),)
    if base is defaultdict:
        return vars(base)["default_factory"].__get__(value), contents(value)
    if base is deque:
        return contents(value), vars(base)["maxlen"].__get__(value)
    return vars(BaseException)["args"].__get__(value) if issubclass(base, BaseException) else None

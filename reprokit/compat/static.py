"""Read what Python itself stores in an object, without running a method or a property of its class.

`isinstance`, `getattr`, `len` and `iter` all may run the program's code, and so change what is being observed.
"""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, deque
from typing import Any

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_STORAGE = (types.GetSetDescriptorType, types.MemberDescriptorType)


def is_a(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def namespace(value: Any) -> Any:
    """Return the object's `__dict__`, or an empty one."""
    for kind in type(value).__mro__:
        if type(storage := vars(kind).get("__dict__")) in _STORAGE:
            return storage.__get__(value)  # type: ignore[union-attr]
    return {}


def slots(value: Any) -> dict[str, Any]:
    """Return the slots that are set."""
    found: dict[str, Any] = {}
    for name, member in slot_members(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = member.__get__(value)
    return found


def slot_members(kind: type) -> dict[str, Any]:
    members = (item for base in reversed(kind.__mro__) if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return values


def contents(value: Any) -> Any:
    """Return the items of a container as a plain dict, list or set, or None if it is no container."""
    kind = type(value)
    if kind is dict or kind is list or kind is tuple:
        return value
    if issubclass(kind, dict):
        return dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(value))  # type: ignore[arg-type]
    for base, plain in ((list, list), (tuple, list), (deque, list), (set, set), (frozenset, set)):
        if issubclass(kind, base):
            return plain(base.__iter__(value))
    return None


def native_base(kind: Any) -> type:
    """Return the class, written in C, that lays out the objects of this one."""
    while kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE:
        if type(vars(kind).get("__new__")) is types.BuiltinFunctionType:
            break
        kind = kind.__base__
    return kind

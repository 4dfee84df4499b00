"""The call that makes each kind of object again. Definitions, arguments and scenarios are all written from these."""

from __future__ import annotations

import ast
import collections
import copyreg
import dataclasses
import enum
import functools
import inspect
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from reprokit import compat
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Build, Code
from reprokit.model.origins import is_installed
from reprokit.recorder.values.snapshot import device_name
from reprokit.render.expressions import Expressions, is_name

_EMPTY_WITHOUT_ARGUMENTS = (
    *(object, dict, list, collections.OrderedDict, types.SimpleNamespace),
    *(torch.nn.Module, torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict),
)


@dataclass(frozen=True)
class Recipe:
    """A call on live values. `make` is a live value too, or a callee as `Build` takes it."""

    make: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def written(self, part: Callable[[Any, str], Any]) -> Build | Code:
        """`part` writes one of the values, and gets its keyword if it has one."""
        if self.make is getattr and is_name(name := self.args[1]):
            owner = part(self.args[0], "")
            return Code(f"{owner.text}.{name}") if isinstance(owner, Code) else Build("getattr", (owner, name))
        callee = self.make if isinstance(self.make, str) else Expressions().value(part(self.make, ""))
        args = tuple(part(arg, "") for arg in self.args)
        return Build(callee, args, {key: part(item, key) for key, item in self.kwargs.items()})


def of_parts(value: Any, is_kept: Callable[[str], bool] = lambda name: True) -> Recipe | None:
    """Return the recipe for an object that is nothing but its parts. `is_kept` tells which methods classes keep."""
    kind = type(value)
    if isinstance(value, mock.NonCallableMock):
        return Recipe(mock.MagicMock, (), _behaviour_of_mock(dict(vars(value))))
    if (inner := compat.pickling.disabled_inside(value)) is not None:
        return Recipe("torch.compiler.disable", (inner,))
    if kind is types.MethodType:
        name = getattr(value.__func__, "__name__", "")
        held = inspect.getattr_static(value.__self__, name, None)
        if is_kept(name) and (held.__func__ if isinstance(held, classmethod) else held) is value.__func__:
            return Recipe(getattr, (value.__self__, name))
        return Recipe(".__get__", (value.__func__, value.__self__))
    if kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType):
        return Recipe(getattr, (value.__self__, value.__name__))
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return Recipe(getattr, (value.__objclass__, value.__name__))
    if kind in (staticmethod, classmethod):
        return Recipe(kind, (value.__func__,))
    if kind is functools.cached_property:
        return Recipe(kind, (value.func,))
    if kind is property:
        return Recipe(kind, (value.fget, value.fset))
    if isinstance(value, functools.partial):
        return Recipe(kind, (value.func, *value.args), value.keywords)
    if isinstance(value, enum.Enum):
        return Recipe(getattr, (kind, value.name))
    if isinstance(value, tuple):
        return Recipe(kind, tuple(value) if hasattr(kind, "_fields") else (tuple(value),))
    if (numpy := sys.modules.get("numpy")) and kind is numpy.ndarray:
        return Recipe(numpy.array, (value.tolist(),), {"dtype": str(value.dtype)})
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biufcUS":
        return Recipe(kind, (value.item(),))
    return None


def _behaviour_of_mock(state: dict[str, Any]) -> dict[str, Any]:
    given = {name: part for name in ("side_effect", "wraps") if (part := state.get(f"_mock_{name}")) is not None}
    returned = state.get("_mock_return_value", mock.DEFAULT)
    if returned is not mock.DEFAULT and not isinstance(returned, mock.NonCallableMock):
        given["return_value"] = returned
    return given


def is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or type(value).__name__ in ("Namespace", "SimpleNamespace")


def by_constructor(value: Any) -> Recipe | None:
    """Return the recipe for a record or a dictionary, whose class takes all of its state as arguments."""
    kind = type(value)
    if is_record(value) and not hasattr(kind, "__post_init__"):
        names = [f.name for f in dataclasses.fields(value) if f.init] if dataclasses.is_dataclass(kind) else vars(value)
        return Recipe(kind, (), {name: getattr(value, name) for name in names})
    if not isinstance(value, dict):
        return None
    if all(type(key) is str for key in value):
        return Recipe(kind, (), dict(value))
    if kind is not dict:
        raise Unsupported(f"a {kind.__name__} whose keys are no strings is not supported")
    return Recipe(kind, (list(value.items()),))


def by_attributes(value: Any) -> Recipe:
    """Return the recipe that gives an instance its attributes, in place of a call of `__init__`."""
    kind = type(value)
    state = compat.modules.module_state(value) if isinstance(value, torch.nn.Module) else dict(vars(value))
    return Recipe("rebuild", (kind,), state) if state or kind.__new__ is not object.__new__ else _empty(kind)


def blank(value: Any, keeps_init: Callable[[type], bool]) -> Recipe:
    """Return the recipe for an instance that has no attributes and no items yet."""
    kind = type(value)
    if isinstance(value, types.ModuleType):
        return Recipe(types.SimpleNamespace)
    if isinstance(value, types.FunctionType):
        raise Unsupported(f"the source of {value.__qualname__} cannot be copied")
    if kind is collections.defaultdict:
        return Recipe(kind, (value.default_factory,))
    if not says_how_to_copy_it(value) and (isinstance(value, dict | list) or is_only_attributes(value)):
        return _empty(kind, keeps_init)
    make, arguments = value.__reduce_ex__(2)[:2]
    is_new = make is copyreg.__newobj__  # type: ignore[attr-defined]
    return Recipe(".__new__", (kind, *arguments)) if is_new else Recipe(make, arguments)


def _empty(kind: type, keeps_init: Callable[[type], bool] = lambda base: True) -> Recipe:
    initialiser = next(base for base in kind.__mro__ if "__init__" in vars(base) and keeps_init(base))
    return Recipe(kind) if initialiser in _EMPTY_WITHOUT_ARGUMENTS else Recipe("rebuild", (kind,))


def says_how_to_copy_it(value: Any) -> bool:
    """Tell whether a class that a library has made in a function has a `__reduce__`. No import would find it."""
    how = getattr(type(value).__reduce__, "__code__", None)
    return how is not None and is_installed(how.co_filename) and "<locals>" in type(value).__qualname__


def singleton(value: Any) -> tuple[str, str] | None:
    """Return the module and the dotted path of an object that says it is copied by its name."""
    if says_how_to_copy_it(value) and isinstance(name := value.__reduce_ex__(2), str):
        home = pickle.whichmodule(value, name)  # type: ignore[attr-defined]
        return home, f"{home}.{name}"
    return None


def is_only_attributes(value: Any) -> bool:
    """Tell whether an object has no state in C."""
    kind = type(value)
    return isinstance(value, torch.nn.Module) or kind is types.SimpleNamespace or kind.__new__ is object.__new__


def standard_layer(module: torch.nn.Module) -> tuple[str, torch.nn.Module] | None:
    """Return the call that makes a layer of torch.nn with fresh weights, and what it makes, if its repr is one."""
    if getattr(torch.nn, type(module).__name__, None) is not type(module) or any(module.children()):
        return None
    text = f"torch.nn.{module!r}"
    try:
        call = ast.parse(text, mode="eval").body
        assert isinstance(call, ast.Call)
        args = map(ast.literal_eval, call.args)
        with torch.device("meta"):
            made = type(module)(*args, **{str(key.arg): ast.literal_eval(key.value) for key in call.keywords})
    except (SyntaxError, ValueError, TypeError):
        return None
    ours, theirs = module.state_dict(), made.state_dict()
    if {key: tensor.shape for key, tensor in ours.items()} != {key: tensor.shape for key, tensor in theirs.items()}:
        return None
    for tensor in list(ours.values())[:1]:
        if (tensor.device.type, tensor.dtype) != ("cpu", torch.float32):
            text += f".to({device_name(tensor.device)!r}, {tensor.dtype})"
    return text if module.training else f"{text}.eval()", made

"""Live objects, such as modules and dataclasses, as the calls that make them again."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from reprokit import compat
from reprokit.capture.callables import torch_path
from reprokit.capture.source.wrappers import factory_of
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Build, Code, Device
from reprokit.recorder.values.snapshot import device_name
from reprokit.worker.constants import refuse, to_data

if TYPE_CHECKING:
    from reprokit.capture.source.definitions import Definitions

_MAX_LITERAL = 256


def is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or type(value).__name__ in ("Namespace", "SimpleNamespace")


class Objects:
    """With `tensor`, the values are arguments of a call, and any object can be rebuilt from its attributes."""

    def __init__(
        self, definitions: Definitions, tensor: Callable[[Any], Any] | None = None, plain_only: bool = False
    ) -> None:
        self._definitions, self._tensor, self._plain_only = definitions, tensor, plain_only
        self._open: set[int] = set()

    def data(self, value: Any) -> Any:
        return to_data(value, self._tensor or inline_tensor, self._object)

    def _object(self, value: Any) -> Any:
        value = compat.dynamo.uncompiled(value)
        if (made := factory_of(value)) and not self._definitions.original_of(value):
            return Build(self._definitions.reference(made[0]), (), self.data(made[1]))
        if isinstance(value, mock.NonCallableMock):
            return self._mock(dict(vars(value)))
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)) or torch_path(value):
            return Code(self._definitions.reference(value))
        if self._plain_only:
            refuse(value)
        if id(value) in self._open:
            raise Unsupported(f"a {type(value).__name__} that contains itself is not supported")
        self._open.add(id(value))
        try:
            return self._known_kind(value) or self._any_kind(value)
        finally:
            self._open.discard(id(value))

    def _mock(self, state: dict[str, Any]) -> Build:
        self._definitions.add("import unittest.mock", "import")
        given = {name: state.get(f"_mock_{name}") for name in ("side_effect", "wraps")}
        returned = state.get("_mock_return_value", mock.DEFAULT)
        given = {name: value for name, value in given.items() if value is not None}
        if returned is not mock.DEFAULT and not isinstance(returned, mock.NonCallableMock):
            given["return_value"] = returned
        return Build("unittest.mock.MagicMock", (), self.data(given))

    def _known_kind(self, value: Any) -> Build | Code | None:
        kind, data, reference = type(value), self.data, self._definitions.reference
        if isinstance(value, types.MethodType):
            owner = value.__self__  # such as a PatternMatcherPass, which only the statements that fill it can make
            name = None if self._tensor or is_record(owner) else self._definitions.variable_holding(owner)
            return Build("getattr", (Code(name) if name else data(owner), value.__name__))
        if kind in (staticmethod, classmethod):
            return Build(kind.__name__, (data(value.__func__),))
        if kind is property:
            return Build("property", data((value.fget, value.fset)))
        if isinstance(value, enum.Enum):
            return Code(f"{reference(kind)}.{value.name}")
        if isinstance(value, functools.partial):
            return Build(reference(kind), data((value.func, *value.args)), data(value.keywords))
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            self._definitions.add("import numpy", "import")
            array = Build("numpy.array", (data(value.tolist()),), {"dtype": str(value.dtype)})
            return array if kind.__name__ == "ndarray" else Build(f"numpy.{kind.__name__}", array.args)
        if isinstance(value, tuple):
            return Build(reference(kind), data(tuple(value)) if hasattr(kind, "_fields") else (data(list(value)),))
        if is_record(value) and not hasattr(kind, "__post_init__"):
            names = (
                [f.name for f in dataclasses.fields(value) if f.init]
                if dataclasses.is_dataclass(value)
                else vars(value)
            )
            return Build(reference(kind), (), {name: data(getattr(value, name)) for name in names})
        if isinstance(value, dict):
            if all(type(key) is str for key in value):
                return Build(reference(kind), (), data(dict(value)))
            return Build("dict", (data(list(value.items())),)) if kind is dict else refuse(value)
        if isinstance(value, torch.nn.Module) and compat.modules.has_hooks(value):
            raise Unsupported("a module with hooks is not supported")
        layer = standard_layer(value) if isinstance(value, torch.nn.Module) else None
        return Code(layer[0]) if layer else None

    def _any_kind(self, value: Any) -> Build | Code:
        is_module = isinstance(value, torch.nn.Module)
        if callable(value) and not is_module and (name := self._definitions.variable_holding(value)):
            return Code(name)
        if self._tensor is None or not hasattr(value, "__dict__"):
            refuse(value)
        state = compat.modules.module_state(value) if is_module else dict(vars(value))
        if not state and type(value).__init__ is object.__init__ and type(value).__new__ is object.__new__:
            return Build(self._definitions.reference(type(value)))
        return Build("rebuild", (Code(self._definitions.reference(type(value))),), self.data(state))


def inline_tensor(tensor: torch.Tensor) -> Build:
    """A tensor that a definition refers to. Large ones become random: the repro is tested either way."""
    placement = {"dtype": Code(str(tensor.dtype)), "device": Device(device_name(tensor.device))}
    if tensor.numel() <= _MAX_LITERAL:
        return Build("torch.tensor", (tensor.tolist(),), placement)
    return Build("torch.randn" if tensor.is_floating_point() else "torch.zeros", (tuple(tensor.shape),), placement)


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

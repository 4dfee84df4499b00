"""A live object as one expression, which holds those of its parts."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from reprokit import compat
from reprokit.capture.callables import torch_path
from reprokit.capture.source import recipes
from reprokit.capture.source.recipes import Recipe
from reprokit.capture.source.wrappers import factory_of
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Build, Code, Device
from reprokit.recorder.values.snapshot import device_name
from reprokit.worker.constants import refuse, to_data

if TYPE_CHECKING:
    from reprokit.capture.source.definitions import Definitions

_MAX_LITERAL = 256
_CODE = (types.FunctionType, types.BuiltinFunctionType, type)


class Objects:
    """With `tensor`, the values are arguments of a call, and any object can be rebuilt from its attributes."""

    def __init__(
        self, definitions: Definitions, tensor: Callable[[Any], Any] | None = None, plain_only: bool = False
    ) -> None:
        self._definitions, self._tensor, self._plain_only = definitions, tensor, plain_only
        self._open: set[int] = set()

    def data(self, value: Any) -> Any:
        return to_data(value, self._tensor or inline_tensor, self._object)

    def _object(self, value: Any) -> Build | Code:
        value = compat.dynamo.uncompiled(value)
        if (made := factory_of(value)) and not self._definitions.original_of(value):
            return self._written(Recipe(made[0], (), made[1]))
        if isinstance(value, _CODE) or torch_path(value):
            return Code(self._definitions.reference(value))
        if self._plain_only and not isinstance(value, mock.NonCallableMock):
            refuse(value)
        if id(value) in self._open:
            raise Unsupported(f"a {type(value).__name__} that contains itself is not supported")
        self._open.add(id(value))
        try:
            return self._instance(value)
        finally:
            self._open.discard(id(value))

    def _instance(self, value: Any) -> Build | Code:
        variable_holding = self._definitions.variable_holding
        # An owner such as a PatternMatcherPass can only be made by the statements that fill it.
        is_method = isinstance(value, types.MethodType) and not (self._tensor or recipes.is_record(value.__self__))
        if is_method and (name := variable_holding(value.__self__)):
            return Code(f"{name}.{value.__name__}")
        if recipe := recipes.of_parts(value) or recipes.by_constructor(value):
            return self._written(recipe)
        if isinstance(value, torch.nn.Module):
            if compat.modules.has_hooks(value):
                raise Unsupported("a module with hooks is not supported")
            if layer := recipes.standard_layer(value):
                return Code(layer[0])
        elif callable(value) and (name := variable_holding(value)):
            return Code(name)
        if self._tensor is None or not hasattr(value, "__dict__"):
            refuse(value)
        return self._written(recipes.by_attributes(value))

    def _written(self, recipe: Recipe) -> Build | Code:
        return recipe.written(lambda part, keyword: self.data(part))


def inline_tensor(tensor: torch.Tensor) -> Build:
    """A tensor that a definition refers to. Large ones become random: the repro is tested either way."""
    placement = {"dtype": Code(str(tensor.dtype)), "device": Device(device_name(tensor.device))}
    if tensor.numel() <= _MAX_LITERAL:
        return Build("torch.tensor", (tensor.tolist(),), placement)
    return Build("torch.randn" if tensor.is_floating_point() else "torch.zeros", (tuple(tensor.shape),), placement)

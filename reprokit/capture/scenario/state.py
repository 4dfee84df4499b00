"""Make an object in a scenario, and give it its state one statement at a time."""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.scenario import definitions
from reprokit.capture.scenario.heap import Heap, Slot, Slots
from reprokit.capture.source import recipes
from reprokit.model.case import COMPILER
from reprokit.model.errors import Unsupported
from reprokit.recorder.values.python_state import attributes_of
from reprokit.recorder.values.rebuild import LeftOut
from reprokit.render.expressions import is_name, quote

_REGISTERED_WHEN_SET = (torch.nn.Module, torch.nn.Parameter)
_MOST_ITEMS = 512
_CLASS = ("class",)


@dataclass
class Compiled:
    """Stands for a function or module that the program has compiled, inside what a compiled call reaches."""

    inner: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def create(heap: Heap, value: Any, hint: str) -> None:
    """Write the statements that make an object, and give it its state."""
    if isinstance(value, type):
        return definitions.write_class(heap, value, hint)
    if heap.reach.can_write(value):
        return definitions.write_function(heap, value, hint)
    if (wrapped := _wrapped(heap, value, hint.rstrip("="))) is not None:
        return heap.emit(f"{heap.variable_for(value, hint)} = {wrapped}")
    if type(value) in (list, dict, set):
        name = heap.variable_for(value, hint)
        heap.emit(f"{name} = {_literal(heap, value, name)}")
        return heap.update(value, in_place=lambda slot: True)
    if isinstance(value, torch.nn.Module) and (layer := recipes.standard_layer(value)):
        heap.emit(f"{heap.variable_for(value, hint)} = {layer[0]}")
        made = compat.modules.module_state(layer[1])
        return heap.update(
            value, {_CLASS, *(key for key, part in made.items() if not torch.is_tensor(part))}.__contains__
        )
    expression = heap.written(recipes.blank(value, functools.partial(definitions.keeps_init, heap)), hint.rstrip("="))
    heap.emit(f"{heap.variable_for(value, hint)} = {expression}")
    is_training = isinstance(value, torch.nn.Module) and value.training
    return heap.update(value, {_CLASS, *(["training"] if is_training else [])}.__contains__)


def _wrapped(heap: Heap, value: Any, hint: str) -> str | None:
    """Return the expression for an object that has no state but what it is made from."""
    kind = type(value)
    if kind is LeftOut:
        return "None"
    if kind is Compiled:
        return f"{COMPILER}({heap.value(value.inner, hint)})"
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray":  # as an input, its values can shrink
        is_a_tensor = value.dtype.char in "?bBhilqefdFD"
        return f"{heap.value(torch.tensor(value.copy()), hint)}.numpy()" if is_a_tensor else None
    if recipe := recipes.of_parts(value, lambda name: name in heap.reach.names or name == "forward"):
        return heap.written(recipe, "owner" if kind in (types.MethodType, types.BuiltinMethodType) else hint)
    if callable(value) and not isinstance(value, torch.nn.Module) and hasattr(value, "__wrapped__"):
        return _decorated(heap, inspect.unwrap(value), hint)
    return None


def _decorated(heap: Heap, function: Any, hint: str) -> str:
    expression = heap.value(function, hint)
    for decorator in reversed(definitions.decorators_of(heap, function)):
        expression = f"{ast.unparse(decorator)}({expression})"
    return expression


def _literal(heap: Heap, value: Any, name: str) -> str:
    if len(value) > _MOST_ITEMS:
        raise Unsupported(f"{name} has more than {_MOST_ITEMS} items")
    if isinstance(value, dict):
        items = (f"{heap.value(key, 'key')}: {heap.value(item, str(key)[:20])}" for key, item in dict.items(value))
        return f"{{{', '.join(items)}}}"
    spelled = [heap.value(item, f"{name}_item") for item in value]
    if isinstance(value, set):
        return f"{{{', '.join(sorted(spelled))}}}" if value else "set()"
    return f"[{', '.join(spelled)}]"


def slots_of(heap: Heap, value: Any, name: str) -> Slots:
    if isinstance(value, type):
        return definitions.slots_of_class(heap, value, name)
    if heap.reach.can_write(value):
        return definitions.slots_of_function(heap, value, name)
    if _wrapped(heap, value, name) is not None:
        return {}
    slots: Slots = {}
    if isinstance(value, types.ModuleType):
        held = {key: item for key, item in vars(value).items() if key in heap.reach.names}
        return {key: Slot(f"{name}.{key} = {heap.value(item, key)}") for key, item in held.items() if key[:2] != "__"}
    if recipes.says_how_to_copy_it(value):
        return _state(heap, value, name)
    slots[_CLASS] = Slot(f"{name}.__class__ = {heap.value(type(value), type(value).__name__)}")
    if isinstance(value, dict):
        for key, item in dict.items(value):
            at = heap.value(key, "key")
            slots["item", at] = Slot(f"{name}[{at}] = {heap.value(item, str(key)[:20])}", f"{name}.pop({at}, None)")
    elif isinstance(value, list):
        slots["items",] = Slot(f"{name}[:] = {_literal(heap, value, name)}")
    elif isinstance(value, set | collections.deque):
        fill = "update" if isinstance(value, set) else "extend"
        slots["items",] = Slot(f"{name}.clear()\n{name}.{fill}({_literal(heap, value, name)})")
    elif not recipes.is_only_attributes(value) and hasattr(value, "__setstate__"):
        return _state(heap, value, name)
    return slots | _attributes(heap, value, name) | _hooks(heap, value, name)


def _state(heap: Heap, value: Any, name: str) -> Slots:
    reduced: Any = value.__reduce_ex__(2)
    if len(reduced) < 3 or reduced[2] is None:
        return {}
    restore = f"{name}.__setstate__" if hasattr(value, "__setstate__") else f"vars({name}).update"
    return {"state": Slot(f"{restore}({heap.value(reduced[2], 'state')})")}


def _attributes(heap: Heap, value: Any, name: str) -> Slots:
    is_module = isinstance(value, torch.nn.Module)
    held = compat.modules.module_state(value) if is_module else attributes_of(value)
    setter = inspect.unwrap(type(value).__setattr__)
    has_own_setter = isinstance(setter, types.FunctionType) and not setter.__code__.co_filename.startswith(
        compat.TORCH_FOLDER
    )
    slots: dict[Hashable, Slot] = {}
    registered = compat.modules.registered(value) if is_module else {}
    for key, item in held.items():
        if is_module and key in vars(value) and (key in registered or isinstance(item, _REGISTERED_WHEN_SET)):
            place = f"vars({name})[{quote(key)}]"
            slots["unregistered", key] = Slot(f"{place} = {heap.value(item, key)}", f"del {place}")
            if key not in registered:
                continue
            item = registered[key]
        is_part = is_module and (isinstance(item, torch.nn.Module | torch.Tensor) or key == "training")
        if "dynamo" in key or not (is_part or heap.reach.is_named(key)):
            continue
        spelled = heap.value(item, key)
        if is_module and key in compat.modules.buffers_of(value):
            text = f"{name}.register_buffer({quote(key)}, {spelled})"
        elif not is_part and isinstance(getattr(type(value), key, None), property):
            text = f"vars({name})[{quote(key)}] = {spelled}"
        elif not is_part and has_own_setter:
            text = f"object.__setattr__({name}, {quote(key)}, {spelled})"
        else:
            text = f"{name}.{key} = {spelled}" if is_name(key) else f"setattr({name}, {quote(key)}, {spelled})"
        slots[key] = Slot(text, f"delattr({name}, {quote(key)})")
    return slots


def _hooks(heap: Heap, value: Any, name: str) -> Slots:
    slots: Slots = {}
    for number, method, hook, rest in compat.modules.hooks_of(value) if isinstance(value, torch.nn.Module) else ():
        handle = heap.name_of(("handle", number), "handle", False)
        slots["hook", number] = Slot(
            f"{handle} = {name}.{method}({heap.value(hook, 'hook')}{rest})", f"{handle}.remove()"
        )
    return slots

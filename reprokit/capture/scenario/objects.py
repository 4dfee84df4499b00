"""How each kind of object is made in a scenario, and what its state consists of."""

from __future__ import annotations

import ast
import collections
import copyreg
import enum
import functools
import inspect
import pickle
import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.scenario import definitions
from reprokit.capture.scenario.code import function_in
from reprokit.capture.scenario.heap import Heap, Slot, Slots
from reprokit.capture.source.objects import standard_layer
from reprokit.model.case import COMPILER
from reprokit.model.errors import Unsupported
from reprokit.model.origins import is_installed
from reprokit.recorder.values.python_state import attributes_of
from reprokit.recorder.values.rebuild import LeftOut
from reprokit.render.expressions import is_name, quote

_EMPTY_WITHOUT_ARGUMENTS = (
    *(object, dict, list, collections.OrderedDict, types.SimpleNamespace),
    *(torch.nn.Module, torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict),
)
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
    if isinstance(value, torch.nn.Module) and (layer := standard_layer(value)):
        heap.emit(f"{heap.variable_for(value, hint)} = {layer[0]}")
        made = compat.modules.module_state(layer[1])
        return heap.update(
            value, {_CLASS, *(key for key, part in made.items() if not torch.is_tensor(part))}.__contains__
        )
    expression = _empty(heap, value, hint.rstrip("="))
    heap.emit(f"{heap.variable_for(value, hint)} = {expression}")
    is_training = isinstance(value, torch.nn.Module) and value.training
    return heap.update(value, {_CLASS, *(["training"] if is_training else [])}.__contains__)


def _wrapped(heap: Heap, value: Any, hint: str) -> str | None:
    """Return the expression for an object that has no state but what it is made from."""
    kind, spell = type(value), functools.partial(heap.value, hint=hint)
    if kind is LeftOut:
        return "None"
    if _says_how_to_copy_it(value) and isinstance(name := value.__reduce_ex__(2), str):
        heap.import_module(home := pickle.whichmodule(value, name))  # type: ignore[attr-defined]
        return f"{home}.{name}"
    if kind is Compiled:
        return f"{COMPILER}({spell(value.inner)})"
    if (inner := compat.pickling.disabled_inside(value)) is not None:
        return f"torch.compiler.disable({spell(inner)})"
    if kind is types.MethodType:
        owner, name = heap.value(value.__self__, "owner"), getattr(value.__func__, "__name__", "")
        if name in heap.reach.names | {"forward"} and inspect.getattr_static(value.__self__, name, 0) is value.__func__:
            return f"{owner}.{name}"
        return f"{spell(value.__func__)}.__get__({owner})"
    if kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType):
        return f"{heap.value(value.__self__, 'owner')}.{value.__name__}"
    if kind in (staticmethod, classmethod, functools.cached_property):
        return f"{spell(kind)}({spell(function_in(value)[0])})"
    if kind is property:
        return f"property({spell(value.fget)}, {spell(value.fset)})"
    if kind is functools.partial:
        keywords = [f"{key}={heap.value(item, key)}" for key, item in value.keywords.items()]
        return f"{spell(kind)}({', '.join([*map(spell, (value.func, *value.args)), *keywords])})"
    if isinstance(value, enum.Enum):
        return f"{heap.value(kind, kind.__name__)}.{value.name}"
    if isinstance(value, tuple):
        return f"{heap.value(kind, kind.__name__)}({'*' if hasattr(kind, '_fields') else ''}{spell(tuple(value))})"
    if kind.__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.char in "?bBhilqefdFD":
        tensor = heap.value(torch.tensor(value.copy()), hint)
        return f"{tensor}.numpy()" + ("" if kind.__name__ == "ndarray" else "[()]")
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


def _empty(heap: Heap, value: Any, hint: str) -> str:
    """Return the expression for an instance that has no attributes and no items yet."""
    kind = type(value)
    if isinstance(value, types.ModuleType):
        return f"{heap.value(types.SimpleNamespace)}()"
    if isinstance(value, types.FunctionType):
        raise Unsupported(f"the source of {value.__qualname__} cannot be copied")
    if kind is collections.defaultdict:
        return f"{heap.value(kind)}({heap.value(value.default_factory, 'default')})"
    if _says_how_to_copy_it(value) or not (
        isinstance(value, torch.nn.Module | dict | list) or _is_only_attributes(value)
    ):
        make, arguments = value.__reduce_ex__(2)[:2]
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            cls = heap.value(kind, kind.__name__)
            return f"{cls}.__new__({', '.join([cls, *(heap.value(item, hint) for item in arguments[1:])])})"
        return f"{heap.value(make, 'make')}({', '.join(heap.value(item, hint) for item in arguments)})"
    cls = heap.value(kind, kind.__name__)
    initialised = (base for base in kind.__mro__ if "__init__" in vars(base) and definitions.keeps_init(heap, base))
    is_empty = next(initialised) in _EMPTY_WITHOUT_ARGUMENTS
    return f"{cls}()" if is_empty else f"rebuild({cls})"


def _says_how_to_copy_it(value: Any) -> bool:
    """Tell whether a class that a library has made in a function has a `__reduce__`. No import would find it."""
    how = getattr(type(value).__reduce__, "__code__", None)
    return how is not None and is_installed(how.co_filename) and "<locals>" in type(value).__qualname__


def _is_only_attributes(value: Any) -> bool:
    """Tell whether an object has no state in C."""
    return type(value) is types.SimpleNamespace or type(value).__new__ is object.__new__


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
    if _says_how_to_copy_it(value):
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
    elif not (isinstance(value, torch.nn.Module) or _is_only_attributes(value)) and hasattr(value, "__setstate__"):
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

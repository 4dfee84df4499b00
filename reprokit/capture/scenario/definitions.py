"""Write functions and classes into a scenario, with the variables that they use."""

from __future__ import annotations

import abc
import ast
import builtins
import copy
import enum
import types
from functools import partial
from typing import Any

from reprokit.capture.scenario.code import FunctionSource, declarations_of, function_in, members_of
from reprokit.capture.scenario.heap import Heap, Slot, Slots
from reprokit.capture.source.code import factory, indented, renamed
from reprokit.compat.static import closure_of
from reprokit.model.errors import Unsupported


def write_function(heap: Heap, function: types.FunctionType, hint: str) -> None:
    code, source = function.__code__, FunctionSource(function)
    name = heap.variable_for(function, hint if hint.endswith("=") or code.co_name == "<lambda>" else code.co_name)
    if heap.reach.needs_a_factory(code):
        cells = {cell: value for cell, value in closure_of(function).items() if cell != "__class__"}
        inner = "function" if code.co_name == "<lambda>" else code.co_name
        own = next((cell for cell, value in cells.items() if value is function), inner)
        cells.pop(own, None)
        if code not in heap.factories:
            heap.factories[code] = heap.fresh(f"make_{code.co_name}")
            heap.emit(factory(heap.factories[code], cells, _definition(heap, source, own), own))
        heap.emit(f"{name} = {heap.factories[code]}({', '.join(heap.value(v, cell) for cell, v in cells.items())})")
    else:
        heap.emit(_definition(heap, source, name))
    heap.codes[heap.identity(function)] = code
    heap.update(function, in_place=lambda slot: isinstance(slot, tuple))


def _definition(heap: Heap, source: FunctionSource, name: str, in_class: bool = False) -> str:
    owner = closure_of(source.function).get("__class__")
    spelled_owner = None if in_class or owner is None else heap.value(owner, owner.__name__)
    return source.text(name, _variables(heap, source), partial(heap.value, hint="default"), spelled_owner)


def _variables(heap: Heap, source: FunctionSource) -> dict[str, str]:
    """Return the spellings of what a function takes from outside. Their values are written once it stands."""
    function, aliases = source.function, {}
    for module in source.submodules():
        heap.import_module(module)
    for name in source.globals():
        if name in function.__globals__ or not hasattr(builtins, name):
            aliases[name] = _global(heap, function, name, name in source.assigned_globals(), heap.later.append)
    if not heap.reach.needs_a_factory(function.__code__):
        values = closure_of(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                aliases[name] = heap.name_of(heap.identity(cell), name, False)
                heap.later.append(partial(heap.bind, aliases[name], values.get(name)))
    return aliases


def _global(heap: Heap, function: types.FunctionType, name: str, is_assigned: bool, schedule: Any) -> str:
    value = function.__globals__.get(name)
    if isinstance(value, types.ModuleType) and (alias := heap.module_name(name, value)):
        return alias
    alias = heap.name_of((function.__globals__.get("__name__"), name), name, True)
    if name in function.__globals__ or is_assigned:
        schedule(partial(_bind_global, heap, alias, function.__globals__, name))
    return alias


def _bind_global(heap: Heap, alias: str, namespace: dict[str, Any], name: str) -> None:
    """A library's object that cannot be written out, such as a context variable, is imported."""
    try:
        heap.bind(alias, namespace.get(name))
    except (Unsupported, TypeError):
        if not namespace.get("__spec__"):
            raise
        heap.import_module(namespace["__name__"])
        heap.emit(f"{alias} = {namespace['__name__']}.{name}")
        heap.known_as(namespace[name], alias, is_final=True)


def decorators_of(heap: Heap, function: Any) -> list[ast.expr]:
    if not heap.reach.can_write(function):
        return []
    decorators = copy.deepcopy(FunctionSource(function).decorators_from_torch())
    names = {node.id for each in decorators for node in ast.walk(each) if isinstance(node, ast.Name)}
    known = sorted(names & function.__globals__.keys())
    aliases = {name: _global(heap, function, name, False, lambda bind: bind()) for name in known}
    return [renamed(decorator, aliases) for decorator in decorators]


def slots_of_function(heap: Heap, function: types.FunctionType, name: str) -> Slots:
    key, code = heap.identity(function), function.__code__
    if heap.codes.setdefault(key, code) != code:
        heap.codes[key], edited = code, heap.fresh(code.co_name)
        heap.emit(_definition(heap, FunctionSource(function), edited))
        heap.emit(f"{name}.__code__ = {edited}.__code__")
    _variables(heap, FunctionSource(function))
    slots: Slots = {("defaults",): Slot(f"{name}.__defaults__ = {heap.value(function.__defaults__, 'default')}")}
    for keyword, value in (function.__kwdefaults__ or {}).items():
        slots["default", keyword] = Slot(f"{name}.__kwdefaults__[{keyword!r}] = {heap.value(value, keyword)}")
    if heap.reach.needs_a_factory(code):
        for cell, value in closure_of(function).items():
            place = f"{name}.__closure__[{code.co_freevars.index(cell)}].cell_contents"
            slots["cell", cell] = Slot(f"{place} = {heap.value(value, cell)}")
    for attribute, value in vars(function).items():
        if not attribute.startswith("_") and heap.reach.is_named(attribute):
            slots[attribute] = Slot(f"{name}.{attribute} = {heap.value(value, attribute)}")
    return slots


def write_class(heap: Heap, cls: type, hint: str) -> None:
    if issubclass(cls, tuple) and "_fields" in vars(cls):
        heap.import_module("collections")
        made = f"collections.namedtuple({cls.__name__!r}, {list(vars(cls)['_fields'])})"
        return heap.emit(f"{heap.variable_for(cls, hint)} = {made}")
    bases = [heap.value(base, base.__name__) for base in cls.__bases__ if _is_needed_base(base)]
    if not any(type(base) is type(cls) for base in cls.__bases__) and type(cls) not in (type, abc.ABCMeta):
        bases.append(f"metaclass={heap.value(type(cls), type(cls).__name__)}")
    decorators, body = declarations_of(cls, partial(heap.value, hint="default"))
    if heap.is_known(cls):  # one of these refers to it
        return None
    name, inside = heap.variable_for(cls, hint if hint.endswith("=") else cls.__name__), []
    for key, member in members_of(cls, heap.reach).items():
        function, decorator, path = function_in(member)
        if heap.reach.can_write(function) and not (heap.is_known(function) or _stands_outside(heap, function)):
            heap.known_as(function, f"{name}.{key}{path}")
            if decorator:
                heap.known_as(member, f"vars({name})[{key!r}]")
                body.append(f"@{heap.value(decorator)}")
            body.append(_definition(heap, FunctionSource(function), key, in_class=True))
            inside.append((key, function))
    head = [*(f"@{decorator}" for decorator in decorators), f"class {name}({', '.join(bases)}):"]
    heap.emit("\n".join([*head, indented("\n".join(body or ["pass"]))]))
    for _, function in inside:
        heap.update(function, in_place=lambda slot: isinstance(slot, tuple))
    declared = {*dict(inside), "__slots__", *getattr(cls, "__dataclass_fields__", ())}
    return heap.update(cls, in_place=declared.__contains__)


def _is_needed_base(base: type) -> bool:
    return base is not object and base.__module__ not in ("typing", "abc")


def _stands_outside(heap: Heap, method: types.FunctionType) -> bool:
    code = method.__code__
    return heap.reach.needs_a_factory(code) or hasattr(method, "__wrapped__") or code.co_name == "<lambda>"


def slots_of_class(heap: Heap, cls: type, name: str) -> Slots:
    if issubclass(cls, tuple) and "_fields" in vars(cls):
        return {}
    members = members_of(cls, heap.reach).items()
    for base in filter(heap.is_known, cls.__bases__):
        heap.value(base)
    for _, member in members:
        if heap.is_known(function := function_in(member)[0]) and function is not member:
            heap.value(function)  # for what has changed in it
    if issubclass(cls, enum.Enum):
        return {}
    return {key: Slot(f"{name}.{key} = {heap.value(member, key)}", f"del {name}.{key}") for key, member in members}


def keeps_init(heap: Heap, cls: type) -> bool:
    """Tell whether a class has its `__init__` in the scenario too."""
    return bool(heap.imported(cls)) or "__dataclass_fields__" in vars(cls) or "__init__" in members_of(cls, heap.reach)

"""The source of live functions and classes, as a scenario holds it."""

from __future__ import annotations

import ast
import copy
import dataclasses
import enum
import functools
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from reprokit.capture.scenario.reach import Reach
from reprokit.capture.source.code import out_of_its_module, renamed
from reprokit.capture.source.imports import module_members
from reprokit.capture.source.project import find_function
from reprokit.capture.source.statements import Function
from reprokit.compat.static import closure_of
from reprokit.recorder.values.bytecode import globals_used_by

_KEPT_DUNDERS = ("__slots__", "__hash__")


class FunctionSource:
    """A function's own code, without decorators, annotations or docstrings."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function
        self.original = find_function(function.__code__)
        self.node = out_of_its_module(self.original, function.__globals__)
        for node in ast.walk(self.node):
            if isinstance(node, Function):
                node.returns = None
            elif isinstance(node, ast.arg):
                node.annotation = None
        if isinstance(self.node, Function):
            self.node.decorator_list = []
        self.words = {node.id for node in ast.walk(self.node) if isinstance(node, ast.Name)}

    def globals(self) -> list[str]:
        return [name for name in globals_used_by(self.function.__code__) if name in self.words]

    def assigned_globals(self) -> set[str]:
        return {name for node in ast.walk(self.node) if isinstance(node, ast.Global) for name in node.names}

    def submodules(self) -> Iterator[str]:
        """Yield the modules that it reaches as attributes of a package, and which something must have imported."""
        values = {**self.function.__globals__, **closure_of(self.function)}
        for path, owner, is_submodule in module_members(self.node, values):
            if is_submodule and vars(owner).get("__spec__"):
                yield f"{owner.__name__}.{path[-1]}"

    def text(self, name: str, aliases: Mapping[str, str], spell: Callable[[Any], str], owner: str | None = None) -> str:
        """Return the definition under this name. `owner` is the class of a method that stands outside it."""
        node, function = renamed(copy.deepcopy(self.node), aliases), self.function

        def parsed(value: Any) -> ast.expr:
            return ast.parse(spell(value), mode="eval").body

        keywords = function.__kwdefaults__ or {}
        node.args.defaults = list(map(parsed, function.__defaults__ or ()))
        node.args.kw_defaults = [parsed(keywords[a.arg]) if a.arg in keywords else None for a in node.args.kwonlyargs]
        for call in (call for call in ast.walk(node) if isinstance(call, ast.Call) and owner):
            if ast.unparse(call) == "super()":
                call.args = [ast.Name(str(owner)), ast.Name(function.__code__.co_varnames[0])]
        if isinstance(node, ast.Lambda):
            return f"{name} = {ast.unparse(node)}"
        node.name = name
        return ast.unparse(node)

    def decorators_from_torch(self) -> list[ast.expr]:
        """Return those of torch's and Python's that do not compile it. Their wrappers cannot be copied."""
        decorators = getattr(self.original, "decorator_list", ())

        def is_one(text: str) -> bool:
            root = self.function.__globals__.get(re.split(r"\W", text)[0])
            home = root.__name__ if isinstance(root, types.ModuleType) else getattr(root, "__module__", None) or ""
            is_foreign = home.partition(".")[0] in ("torch", "functools", "contextlib")
            return is_foreign and not re.search(r"\b(compile|optimize|disable|wraps|cached_property)\b", text)

        return [decorator for decorator in decorators if is_one(ast.unparse(decorator))]


def function_in(member: Any) -> tuple[Any, type | None, str]:
    """Return the function in a class's member, its decorator, and the attributes that lead from the class to it."""
    if isinstance(member, functools.cached_property):
        return member.func, type(member), ".func"
    if type(member) is property and not (member.fset or member.fdel):
        return member.fget, property, ".fget"
    if isinstance(member, staticmethod | classmethod):
        return member.__func__, type(member), ".__func__" if isinstance(member, classmethod) else ""
    return member, None, ""


def members_of(cls: type, reach: Reach) -> dict[str, Any]:
    """Return what the class must hold for the calls. Instances are not made by `__init__`, but given their state."""
    if issubclass(cls, enum.Enum):
        return {name: member for name, member in vars(cls).items() if reach.can_write(function_in(member)[0])}

    def is_needed(name: str, member: Any) -> bool:
        function = member.fget if isinstance(member, property) else function_in(member)[0]
        is_dunder = name.startswith("__")
        if isinstance(function, types.FunctionType):
            if function.__code__.co_filename.startswith("<") or (is_dunder and not reach.can_write(function)):
                return False  # a dataclass makes it again, or Dynamo has put it there
            if any(name in getattr(base, "__abstractmethods__", ()) for base in cls.__mro__[1:]):
                return True
            if is_dunder or function.__code__ in reach.entered:
                return function.__code__ in reach.entered or not (reach.is_lean or name.startswith("__init"))
            return reach.is_named(name) or name in ("backward", "setup_context", "jvp", "vmap")
        if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType):
            return False
        is_torchs = "dynamo" in name or name in ("_backward_cls", "_abc_impl")
        return name in _KEPT_DUNDERS if is_dunder else reach.is_named(name) and not is_torchs

    return {name: member for name, member in vars(cls).items() if is_needed(name, member)}


def declarations_of(cls: Any, spell: Callable[[Any], str]) -> tuple[list[str], list[str]]:
    """Return the decorators of a class, and the lines that must stand in its body for them or its metaclass."""
    if issubclass(cls, enum.Enum):
        return [], [f"{name} = {spell(member.value)}" for name, member in cls.__members__.items()]
    if "__dataclass_fields__" not in vars(cls):
        return [], [f"__slots__ = {tuple(slots)!r}" for slots in [vars(cls).get("__slots__")] if slots]
    lines = []
    for field in (field for field in dataclasses.fields(cls) if field.name in vars(cls).get("__annotations__", ())):
        default = "" if field.default is dataclasses.MISSING else f" = {spell(field.default)}"
        if field.default_factory is not dataclasses.MISSING:
            default = f" = {spell(dataclasses.field)}(default_factory={spell(field.default_factory)})"
        lines.append(f"{field.name}: object{default}")
    options = ["frozen=True"] if vars(cls)["__dataclass_params__"].frozen else []
    options += ["kw_only=True"] if any(field.kw_only for field in dataclasses.fields(cls)) else []
    return [spell(dataclasses.dataclass) + (f"({', '.join(options)})" if options else "")], lines

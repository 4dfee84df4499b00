"""Carry the user's functions, classes and objects into a repro, with all that they refer to."""

from __future__ import annotations

import ast
import builtins
import copy
import dataclasses
import enum
import functools
import inspect
import re
import symtable
import sys
import types
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import torch

from reprokit import compat
from reprokit.case import Statement
from reprokit.errors import Unsupported
from reprokit.graph import Build, Code, Device
from reprokit.load.callables import torch_path
from reprokit.load.constants import to_data
from reprokit.load.project import Function, Project, Scope, closure_of, find_function, first_line, names_bound_by, parse
from reprokit.render.expressions import Expressions
from reprokit.runtime.snapshot import device_name

# What a repro defines itself. The user's names step aside for these.
_TAKEN = ("Repro", "run", "make_args", "rebuild", "DATA", "on_fake_tensors", "compiled", "expected", "actual", "call")
_COMPILE_DECORATOR = re.compile(r"\b(compile|optimize)\b")
_MAX_LITERAL = 256


def travelling_name(name: str) -> str:
    return f"{name}_" if name in _TAKEN else name


def free_names(source: str) -> list[str]:
    """The module-level names that this code reads."""

    def collect(table: symtable.SymbolTable) -> list[str]:
        own = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()]
        return own + [name for child in table.get_children() for name in collect(child)]

    return list(dict.fromkeys(collect(symtable.symtable(source, "definition", "exec"))))


class Standalone(ast.NodeTransformer):
    """Make a piece of source fit to stand at the top of a repro."""

    def __init__(self, rename: Callable[[str], str] = lambda name: name) -> None:
        self.rename = rename
        self.depth = 0

    def visit_Name(self, node: ast.Name) -> ast.AST:
        node.id = self.rename(node.id)
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.arg, node.annotation = self.rename(node.arg), node.annotation if self.annotated else None
        return self.generic_visit(node)

    annotated = False

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        return ast.Global(node.names) if self.depth == 1 else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [d for d in node.decorator_list if not _COMPILE_DECORATOR.search(ast.unparse(d))]
        node.body = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()]
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        return node


class Definitions:
    def __init__(self, project: Project, scopes: list[Scope]) -> None:
        self.project, self.scopes = project, scopes
        self.statements: list[Statement] = []
        self._bound: set[str] = {"torch"}
        self._carried: set[int] = set()
        self._building: set[int] = set()

    def copy(self) -> Definitions:
        other = copy.copy(self)
        other.statements, other._bound, other._carried = list(self.statements), set(self._bound), set(self._carried)
        return other

    def attempt(self, action: Callable[[Definitions], Any]) -> None:
        """Do all of it or, if it is not supported, none."""
        trial = self.copy()
        try:
            action(trial)
        except (Unsupported, SyntaxError):
            return
        vars(self).update(vars(trial))

    def add(self, text: str, role: str = "definition") -> None:
        if Statement(text, role) not in self.statements:
            self.statements.append(Statement(text, role))

    # Source

    def carry(self, statement: ast.stmt, scope: Scope) -> None:
        """Add a statement of the user's, after all that it needs."""
        if id(statement) not in self._carried:
            self._carried.add(id(statement))
            self._bound |= names_bound_by(statement)
            self.add(self.source(statement, scope))

    def source(self, node: Any, scope: Scope) -> str:
        """The code as it stands in a repro. What it refers to is added."""
        plain = Standalone()
        plain.annotated = True  # custom ops take their schema from annotations
        node = plain.visit(copy.deepcopy(node))
        self.require(node, free_names(ast.unparse(node)), scope)
        renaming = Standalone(travelling_name)
        renaming.annotated = True
        if isinstance(node, Function | ast.ClassDef):
            node.name = travelling_name(node.name)
        return ast.unparse(renaming.visit(node))

    def require(self, tree: ast.AST, names: list[str], scope: Scope) -> None:
        for name in names:
            self.bind(name, scope)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", path := ast.unparse(node)):
                root, *rest = path.split(".")
                if root in names and isinstance(module := scope.values.get(root), types.ModuleType):
                    self._reach_into(root, module, rest)

    def _reach_into(self, root: str, module: types.ModuleType, path: list[str]) -> None:
        value = functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)
        owner = functools.reduce(lambda owner, name: getattr(owner, name, None), path[:-1], module)
        if not isinstance(owner, types.ModuleType):
            return
        if not self.project.is_local(owner.__name__):
            # A submodule is only there if something imports it.
            lazy = isinstance(value, types.ModuleType) and value.__name__ == ".".join([module.__name__, *path])
            if lazy and not re.fullmatch(r"torch\.(nn.*|_C.*|ops.*|[a-z]\w*|\w+\.config)", value.__name__):  # type: ignore[union-attr]
                self.add(f"import {value.__name__}", "import")  # type: ignore[union-attr]
        elif isinstance(value, types.ModuleType) and self.project.is_local(value.__name__):
            self.add(f"{'.'.join([root, *path])} = types.SimpleNamespace()")
        else:
            self.bind(path[-1], Scope.of_module(owner))
            self.add(f"{'.'.join([root, *path])} = {travelling_name(path[-1])}")

    def bind(self, name: str, scope: Scope) -> None:
        if name in self._bound or name.startswith("__") or (name not in scope.values and hasattr(builtins, name)):
            return
        statement = scope.binding(name)
        if name not in scope.values:  # a local of a function that has returned
            if statement is None:
                raise Unsupported(f"the name {name} cannot be resolved")
            return (
                self._carry_import(statement)
                if isinstance(statement, ast.Import | ast.ImportFrom)
                else self.carry(statement, scope)
            )
        value, alias = scope.values[name], travelling_name(name)
        local = self.project.is_local(scope.values.get("__name__"))
        if isinstance(value, types.ModuleType):
            self._bind_module(alias, value)
        elif isinstance(statement, ast.ImportFrom) and self._bind_imported(name, statement, scope):
            pass
        elif not local and name in vars(sys.modules.get(scope.values.get("__name__", ""), builtins)):
            self.add(f"from {scope.values['__name__']} import {name}" + f" as {alias}" * (alias != name), "import")
        elif isinstance(statement, Function | ast.ClassDef):
            self.carry(statement, _with_closure(scope, value))
        else:
            self._bound.add(name)
            self._bind_value(alias, value, statement, scope)
        self._bound.add(name)

    def _carry_import(self, statement: ast.stmt) -> None:
        self.add(ast.unparse(statement), "import")

    def _bind_module(self, name: str, module: types.ModuleType) -> None:
        if self.project.is_local(module.__name__):
            self.add("import types", "import")
            self.add(f"{name} = types.SimpleNamespace()")
        else:
            self.add(f"import {module.__name__}" + f" as {name}" * (name != module.__name__), "import")

    def _bind_imported(self, name: str, statement: ast.ImportFrom, scope: Scope) -> bool:
        package = scope.values.get("__package__") or ""
        parent = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
        module = sys.modules.get(".".join(filter(None, [parent, statement.module])))
        original = next(alias.name for alias in statement.names if (alias.asname or alias.name) == name)
        if module is None or getattr(module, original, None) is not scope.values[name]:
            return False
        alias = travelling_name(name)
        if not self.project.is_local(module.__name__):
            self.add(f"from {module.__name__} import {original}" + f" as {alias}" * (alias != original), "import")
            return True
        self.bind(original, Scope.of_module(module))
        if original != name:
            self.add(f"{alias} = {travelling_name(original)}")
        return True

    def _bind_value(self, name: str, value: Any, statement: ast.stmt | None, scope: Scope) -> None:
        """Plain data goes as it is now. Other objects are made the way the user made them."""
        try:
            text = self.spell(value, objects=statement is None or _is_record(value))
        except Unsupported:
            if statement is None:
                raise
            self.carry(statement, scope)
        else:
            if text != name:
                self.add(f"{name} = {text}")

    # Live values

    def spell(self, value: Any, objects: bool = True) -> str:
        def other(item: Any) -> Any:
            if objects or isinstance(item, (types.FunctionType, types.BuiltinFunctionType, type)) or torch_path(item):
                return self._object(item, _inline_tensor, rebuild=False)
            raise Unsupported(f"a value of type {type(item).__name__} is not supported")

        return Expressions().value(to_data(value, _inline_tensor, other))

    def data(self, value: Any, tensor: Callable[[Any], Any], rebuild: bool = True) -> Any:
        """An argument of a call. Its tensors go through `tensor`."""
        return to_data(value, tensor, lambda item: self._object(item, tensor, rebuild))

    def _object(self, value: Any, tensor: Callable[[Any], Any], rebuild: bool) -> Any:
        value = compat.uncompiled(value)
        if id(value) in self._building:
            raise Unsupported(f"a {type(value).__name__} that contains itself is not supported")
        self._building.add(id(value))
        try:
            return self._build(value, lambda item: self.data(item, tensor, rebuild), rebuild)
        finally:
            self._building.discard(id(value))

    def _build(self, value: Any, data: Callable[[Any], Any], rebuild: bool) -> Any:
        kind = type(value)
        if isinstance(value, types.MethodType):
            return Build("getattr", (data(value.__self__), value.__name__))
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)) or torch_path(value):
            return Code(self.reference(value))
        if isinstance(value, enum.Enum):
            return Code(f"{self.reference(kind)}.{value.name}")
        if isinstance(value, functools.partial):
            return Build(self.reference(kind), data((value.func, *value.args)), data(value.keywords))
        if kind.__module__ == "numpy":
            self.add("import numpy", "import")
            return Build(
                "numpy.array" if kind.__name__ == "ndarray" else f"numpy.{kind.__name__}",
                (data(value.tolist()),),
                {"dtype": str(value.dtype)} if kind.__name__ == "ndarray" else {},
            )
        if isinstance(value, tuple):
            return Build(self.reference(kind), data(tuple(value)) if hasattr(kind, "_fields") else (data(list(value)),))
        if _is_record(value) and not hasattr(kind, "__post_init__"):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else None
            state = (
                {field.name: getattr(value, field.name) for field in fields if field.init} if fields else vars(value)
            )
            return Build(self.reference(kind), (), data(dict(state)))
        if isinstance(value, dict):
            return Build(self.reference(kind), (), data(dict(value)))
        if isinstance(value, torch.nn.Module):
            if compat.has_hooks(value):
                raise Unsupported("a module with hooks is not supported")
            if standard := _standard_module(value):
                return standard
        if (name := self._variable_holding(value)) and not (rebuild and isinstance(value, torch.nn.Module)):
            return Code(name)
        if not rebuild or not hasattr(value, "__dict__"):
            raise Unsupported(f"a value of type {kind.__name__} is not supported")
        state = compat.module_state(value) if isinstance(value, torch.nn.Module) else vars(value)
        return Build("rebuild", (Code(self.reference(kind)),), data(dict(state)))

    def _variable_holding(self, value: Any) -> str | None:
        """For callable objects, such as custom ops and backends, which only their own statement can make."""
        if callable(value) and not isinstance(value, torch.nn.Module):
            for scope in [*self.scopes, *map(Scope.of_module, self.project.modules())]:
                for name, held in list(scope.values.items()):
                    if held is value and scope.binding(name):
                        self.bind(name, scope)
                        return travelling_name(name)
        return None

    def reference(self, value: Any) -> str:
        """An expression for a function or a class."""
        path = torch_path(value)
        if path and (not path.startswith("torch.") or path.count(".") < 3 or path.startswith("torch.ops.")):
            return f"torch.Tensor{path}" if path.startswith(".") else path
        if getattr(torch.nn, name := getattr(value, "__name__", ""), None) is value:
            return f"torch.nn.{name}"
        module_name = getattr(value, "__module__", None) or ""
        module = sys.modules.get(module_name)
        if module and not self.project.is_local(module_name) and getattr(module, name, None) is value:
            self.add(f"import {module_name}", "import")
            return f"{module_name}.{name}"
        if module and self.project.is_local(module_name):
            if vars(module).get(name) is value:
                self.bind(name, Scope.of_module(module))
                return travelling_name(name)
            if text := self._nested(inspect.unwrap(value), module):
                return text
        if text := self._variable_holding(value):
            return text
        raise Unsupported(f"{name or type(value).__name__} cannot be imported or copied into a repro")

    def _nested(self, value: Any, module: types.ModuleType) -> str | None:
        """A lambda, or a function or class that was defined inside a function."""
        if isinstance(value, types.FunctionType) and value.__code__.co_filename == module.__file__:
            node: Any = find_function(value.__code__)
            scope = Scope.of_function(value)
        elif isinstance(value, type):
            classes = (n for n in ast.walk(parse(module.__file__ or "")) if isinstance(n, ast.ClassDef))
            node = next((n for n in classes if n.name == value.__name__), None)
            scope = _with_closure(Scope(module.__file__ or "", first_line(node) if node else 0, vars(module)), value)
        else:
            return None
        if node is None or isinstance(node, ast.Lambda):
            return node and f"({self.source(node, scope)})"
        self.carry(node, scope)
        return travelling_name(node.name)


def _with_closure(scope: Scope, value: Any) -> Scope:
    members = (
        [getattr(member, "__func__", member) for member in vars(value).values()] if isinstance(value, type) else []
    )
    functions = [f for f in (inspect.unwrap(compat.uncompiled(value)), *members) if isinstance(f, types.FunctionType)]
    closures = [closure_of(function) for function in functions if function.__code__.co_filename == scope.file]
    return dataclasses.replace(scope, values=ChainMap(*closures, scope.values))  # type: ignore[arg-type]


def _is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or type(value).__name__ in ("Namespace", "SimpleNamespace")


def _inline_tensor(tensor: torch.Tensor) -> Build:
    """A tensor that a definition refers to. Large ones become random: the repro is tested either way."""
    placement = {"dtype": Code(str(tensor.dtype)), "device": Device(device_name(tensor.device))}
    if tensor.numel() <= _MAX_LITERAL:
        return Build("torch.tensor", (tensor.tolist(),), placement)
    return Build("torch.randn" if tensor.is_floating_point() else "torch.zeros", (tuple(tensor.shape),), placement)


def _standard_module(module: torch.nn.Module) -> Code | None:
    """A layer of torch.nn as the call that makes it, with fresh weights, if its repr is such a call."""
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
    return Code(text + ".eval()" * (not module.training))

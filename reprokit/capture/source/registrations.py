"""Statements of the user's that change torch for good: custom ops, backends, lowerings and patches."""

from __future__ import annotations

import ast
import re
import sys
import types
from functools import partial
from typing import Any

from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.project import Function, Scope, first_line, is_cell, statements_of
from reprokit.core.graph import Graph
from reprokit.worker import compat

_REGISTERS = re.compile(
    r"\b(custom_op|triton_op|impl|impl_abstract|define|allow_in_graph|substitute_in_graph|load_library|load_inline"
    r"|register_(?!buffer|parameter|module|\w*hook)\w+)\b"
)
_RUNS_A_MODEL = re.compile(r"\b(compile|optimize)\(")


def carry_registrations(definitions: Definitions) -> None:
    """Carry them all. The reducer drops those that the failure does not need."""
    scopes = [*map(Scope.of_module, definitions.project.modules()), *reversed(definitions.scopes)]
    running = {scope.file: scope.line for scope in definitions.scopes if len(scope.blocks()) == 1}
    for scope in scopes:
        in_notebook = is_cell(scope.file) and len(scope.blocks()) == 1  # where each cell counts its lines anew
        reached = sys.maxsize if in_notebook else scope.line or running.get(scope.file, sys.maxsize)
        for statement in statements_of(scope.blocks()[0]):
            if (statement.end_lineno or 0) < reached and _changes_torch(statement, scope):
                definitions.attempt(partial(definitions.carry, statement, scope))


def import_packages(definitions: Definitions) -> None:
    """Import what the script imports from other packages, since any of them may register an op or a backend."""
    for module in definitions.project.modules():
        for node in ast.walk(ast.Module(Scope.of_module(module).blocks()[0], [])):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
            known = (*sys.stdlib_module_names, "torch", "numpy", "reprokit")
            _import_installed(definitions, [name for name in names if name.partition(".")[0] not in known])


def import_registering_modules(definitions: Definitions, graph: Graph | None, backend: Any) -> bool:
    """Whether there are custom ops or a foreign backend. A package may import their modules only on demand."""
    paths = {tuple(node.target.split(".")[:4]) for node in (graph.all_nodes() if graph else ())}
    ops = sorted(
        path[2:] for path in paths if path[:2] == ("torch", "ops") and path[2] not in compat.operators.TORCH_NAMESPACES
    )
    files = {file for op in ops for file in compat.operators.files_that_register(*op)}
    loaded = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())} if ops else {}
    # An extension in C++ names no Python file, but its package is usually called as its namespace is.
    names = [op[0] for op in ops] + sorted(
        name for name, held in loaded.items() if held.get("__file__") in files and held.get("__name__") == name
    )
    registered = compat.dynamo.find_backend(backend) if isinstance(backend, str) else None
    if registered and not (home := getattr(registered, "__module__", None) or "").startswith("torch."):
        names.append(home)
    _import_installed(definitions, names)
    return bool(names)


def _import_installed(definitions: Definitions, names: list[str]) -> None:
    for name in names:
        if name in sys.modules and not definitions.project.is_local(name):
            definitions.add(f"import {name}", "import")


def _changes_torch(statement: ast.stmt, scope: Scope, follow_calls: bool = True) -> bool:
    if isinstance(statement, Function | ast.ClassDef):
        return any(_REGISTERS.search(ast.unparse(decorator)) for decorator in statement.decorator_list)
    if isinstance(statement, ast.For):
        inner = list(statements_of(statement.body))
        return not _RUNS_A_MODEL.search(ast.unparse(statement)) and any(_changes_torch(s, scope) for s in inner)
    if isinstance(statement, ast.Assign) and any(_patches_torch(target, scope) for target in statement.targets):
        return True
    if not isinstance(statement, ast.Assign | ast.Expr) or not isinstance(call := statement.value, ast.Call):
        return False
    if _REGISTERS.search(ast.unparse(call.func)):
        return True
    callee = scope.binding(call.func.id) if follow_calls and isinstance(call.func, ast.Name) else None
    if not isinstance(callee, ast.FunctionDef) or _RUNS_A_MODEL.search(ast.unparse(callee)):
        return False
    inside = Scope(scope.file, first_line(callee), scope.values)
    return any(_changes_torch(inner, inside, follow_calls=False) for inner in statements_of(callee.body))


def _patches_torch(target: ast.expr, scope: Scope) -> bool:
    """Such as `lowering.lowerings[op] = ...`. Config and backend flags are read from torch itself."""
    root = target
    while isinstance(root, ast.Attribute | ast.Subscript):
        root = root.value
    if root is target or not isinstance(root, ast.Name):
        return False
    value, binding = scope.values.get(root.id), scope.binding(root.id)
    origin = value.__name__ if isinstance(value, types.ModuleType) else ""
    if isinstance(binding, ast.ImportFrom):
        origin = origin or binding.module or ""
    return origin.partition(".")[0] == "torch" and not re.search(
        r"config|backends\.", f"{origin}.{ast.unparse(target)}"
    )

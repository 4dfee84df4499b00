"""Which part of torch an expression of the user's means, through imports and aliases."""

from __future__ import annotations

import ast
import types

from reprokit.capture.source.project import Scope


def name_in_torch(node: ast.expr, scope: Scope, seen: frozenset[str] = frozenset()) -> str:
    """The full name of what the expression reaches, without any keys. Empty if it does not start at torch."""
    match node:
        case ast.Subscript(container):
            return name_in_torch(container, scope, seen)
        case ast.Attribute(owner, name):
            return (path := name_in_torch(owner, scope, seen)) and f"{path}.{name}"
        case ast.Name(name) if name not in seen:
            path = _origin(name, scope, seen)
            return path if path.partition(".")[0] == "torch" else ""
    return ""


def _origin(name: str, scope: Scope, seen: frozenset[str]) -> str:
    if isinstance(value := scope.values.get(name), types.ModuleType):
        return value.__name__
    match scope.binding(name):
        case ast.ImportFrom(module, aliases, 0):
            return next(f"{module}.{alias.name}" for alias in aliases if (alias.asname or alias.name) == name)
        case ast.Import(aliases):
            return next((alias.name for alias in aliases if alias.asname == name), name)
        case ast.Assign([ast.Name()], ast.Attribute() as other):
            return name_in_torch(other, scope, seen | {name})
    return ""

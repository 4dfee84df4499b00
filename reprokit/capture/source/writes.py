"""The attributes and items that a statement writes, however it spells that."""

from __future__ import annotations

import ast
from dataclasses import dataclass

# Without `clear`: in torch it empties counters and caches on disk, which a replay must leave alone.
EDITING_METHODS = frozenset({"add", "append", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"})


@dataclass(frozen=True)
class Write:
    owner: ast.expr
    target: ast.expr | None = None  # as an assignment would spell it, if the statement says which it is
    value: ast.expr | None = None
    by_method: bool = False  # only the name of a method says so, and `torch.add` writes nothing


def writes_by(statement: ast.stmt) -> list[Write]:
    match statement:
        case ast.Assign(targets, value) if writes := _to(targets, value):
            return writes
        case ast.AnnAssign(target, _, ast.expr() as value) if writes := _to([target], value):
            return writes
        case ast.AugAssign(ast.Name() as container):  # `table |= more` calls a method of the table
            return [Write(container, by_method=True)]
        case ast.AugAssign(target):
            return _to([target], None)
        case ast.Delete(targets):
            return _to(targets, None)
        case ast.Expr(ast.Call() as call) | ast.Assign(_, ast.Call() as call):
            return _by_call(call)
    return []


def _to(targets: list[ast.expr], value: ast.expr | None) -> list[Write]:
    return [
        Write(target.value, target, value) for target in targets if isinstance(target, ast.Attribute | ast.Subscript)
    ]


def _by_call(call: ast.Call) -> list[Write]:
    match call:
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, ast.Constant(str() as name), *value]):
            return [Write(owner, ast.Attribute(owner, name), value[0] if value else None)]
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]):
            return [Write(owner)]
        case ast.Call(ast.Attribute(owner, "update"), [ast.Dict(keys, values)]):
            items = zip(keys, values, strict=True)
            return [Write(owner, key and ast.Subscript(owner, key), value, by_method=True) for key, value in items]
        case ast.Call(ast.Attribute(owner, "pop"), [key, *_]):
            return [Write(owner, ast.Subscript(owner, key), by_method=True)]
        case ast.Call(ast.Attribute(owner, method)) if method in EDITING_METHODS:
            return [Write(owner, by_method=True)]
    return []

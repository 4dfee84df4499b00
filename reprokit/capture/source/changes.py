"""What a statement of the user's changes in torch: it registers something, or patches it."""

from __future__ import annotations

import ast
import re
import types
from dataclasses import dataclass
from numbers import Number

from reprokit import compat
from reprokit.capture.source.conditions import evaluate
from reprokit.capture.source.origins import name_in_torch
from reprokit.capture.source.project import Scope
from reprokit.capture.source.statements import Function
from reprokit.capture.source.writes import Write, writes_by

_REGISTERS = re.compile(
    r"\b(custom_op|triton_op|impl|impl_abstract|define|(allow|disallow|substitute)_in_graph|load_library|load_inline"
    r"|register_(?!buffer|parameter|module|\w*hook)\w+)\b"
)
# These only add to torch. Where a graph uses what they add, it cannot be replayed without them.
_ADDS = re.compile(
    r"\b(custom_op|triton_op|impl|impl_abstract|define|load_library|load_inline"
    r"|register_(fake|autograd|autocast|kernel|vmap|backend))\b"
)


@dataclass(frozen=True)
class Change:
    only_adds: bool = False
    is_torchs: bool = True  # other libraries have functions called register_* too
    place: str | None = None  # the full name of the table or the attribute that a patch writes
    target: str | None = None  # of a patch, as it is written
    holds: bool | None = None  # whether the target has the patch's value now, if that can be looked up


def changes_by(statement: ast.stmt, scope: Scope) -> list[Change]:
    if patches := [write for write in writes_by(statement) if _patches_torch(write, scope)]:
        is_gone = _removal(statement, scope) is not None
        return [
            Change(
                place=name_in_torch(write.target or write.owner, scope),
                target=ast.unparse(write.target) if write.target else None,
                holds=is_gone or _holds(write, scope),
            )
            for write in patches
        ]
    callees = _called_by(statement)
    if _REGISTERS.search(called := " ".join(map(ast.unparse, callees))) or _edits_a_table(statement, scope):
        only_adds = bool(_ADDS.search(called))
        nodes = (node for callee in callees for node in ast.walk(callee) if isinstance(node, ast.Name))
        return [Change(only_adds, is_torchs=only_adds or any(name_in_torch(node, scope) for node in nodes))]
    return []


def repeatable(statement: ast.stmt, scope: Scope) -> ast.stmt:
    """The statement as a replay runs it, without the condition or the handler around it."""
    return _removal(statement, scope) or statement


def _removal(statement: ast.stmt, scope: Scope) -> ast.stmt | None:
    """If it removes an entry of torch's that is gone now, a removal that does not mind an absent entry."""
    match statement, writes_by(statement):
        case ast.Delete([_]) | ast.Expr(), [Write(owner, ast.Subscript(_, key) as entry, None) as write]:
            try:
                if _patches_torch(write, scope):
                    evaluate(entry, scope.values)
            except KeyError:
                return ast.parse(f"{ast.unparse(owner)}.pop({ast.unparse(key)}, None)").body[0]
            except Exception:
                return None
    return None


def _called_by(statement: ast.stmt) -> list[ast.expr]:
    """The function that the statement calls, or its decorators."""
    if isinstance(statement, Function | ast.ClassDef):
        return statement.decorator_list
    if isinstance(statement, ast.Assign | ast.Expr) and isinstance(statement.value, ast.Call):
        return [statement.value.func]
    return []


def _holds(write: Write, scope: Scope) -> bool | None:
    if not (write.target and write.value):
        return None
    try:
        held = evaluate(write.target, scope.values)
    except Exception as error:
        return False if isinstance(error, LookupError | AttributeError) else None
    try:
        given = evaluate(write.value, scope.values)
    except Exception:
        return None
    if not callable(given):  # an equal number or text says nothing of who put it there
        return None
    return held is given or (isinstance(given, types.MethodType) and given == held)


def _patches_torch(write: Write, scope: Scope) -> bool:
    """Such as `lowering.lowerings[op] = ...`. Config and backend flags are read from torch itself."""
    owner = name_in_torch(write.owner, scope)
    if not owner or re.search(r"config|backends\b", f"{owner}.{ast.unparse(write.target or write.owner)}"):
        return False
    if isinstance(write.owner, ast.Name) and isinstance(scope.values.get(write.owner.id), Number | str | tuple):
        return False  # `limit += 1` changes only what the user's name stands for
    return not write.by_method or "._" in owner  # torch's tables are private


def _edits_a_table(statement: ast.stmt, scope: Scope) -> bool:
    """Such as `make_fallback(op)`, which is called for its effect alone."""
    match statement:
        case ast.Expr(ast.Call(callee)):
            return name_in_torch(callee, scope).rpartition(".")[0] in compat.inductor.MODULES_WITH_TABLES
    return False

"""Which statements of the user's register something in torch, such as an op, a backend or a pattern."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from reprokit.capture.source.origins import name_in_torch
from reprokit.capture.source.project import Scope
from reprokit.capture.source.statements import Function
from reprokit.model.torch_tables import TABLE_WRITERS

_REGISTERS = re.compile(
    r"\b(custom_op|triton_op|impl|impl_abstract|define|(allow|disallow|substitute)_in_graph|load_library|load_inline"
    rf"|(?!{'|'.join(TABLE_WRITERS)})register_(?!buffer|parameter|module|\w*hook)\w+)\b"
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


def changes_by(statement: ast.stmt, scope: Scope) -> list[Change]:
    callees = _called_by(statement)
    if _REGISTERS.search(called := " ".join(map(ast.unparse, callees))):
        only_adds = bool(_ADDS.search(called))
        nodes = (node for callee in callees for node in ast.walk(callee) if isinstance(node, ast.Name))
        return [Change(only_adds, is_torchs=only_adds or any(name_in_torch(node, scope) for node in nodes))]
    return []


def _called_by(statement: ast.stmt) -> list[ast.expr]:
    """The function that the statement calls, or its decorators."""
    if isinstance(statement, Function | ast.ClassDef):
        return statement.decorator_list
    if isinstance(statement, ast.Assign | ast.Expr) and isinstance(statement.value, ast.Call):
        return [statement.value.func]
    return []

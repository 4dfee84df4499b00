"""Name what changed between a compilation and a call that ran its code, though it needed new code."""

from __future__ import annotations

import ast
import re

from reprokit.model.blame import GUARD, Blame
from reprokit.model.case import COMPILER, Case, Source

_MOST_NAMED = 4


def stale_guard(case: Case) -> Blame | None:
    """Read it from the statements between the last two calls of a scenario, if the case is one with two."""
    if not (isinstance(case.program, Source) and case.is_scenario):
        return None
    statements = ast.parse(case.program.body).body
    compiled = set(re.findall(rf"(?m)^(\w+) = {re.escape(COMPILER)}\(", case.program.body))
    calls = [at for at, statement in enumerate(statements) if compiled & _names_read_by(statement)]
    if len(calls) < 2:
        return None
    changed = list(dict.fromkeys(map(_what_it_changes, statements[calls[-2] + 1 : calls[-1]])))
    return Blame(
        GUARD, ", ".join(changed[:_MOST_NAMED]) + ", ..." * (len(changed) > _MOST_NAMED) or "the arguments", ()
    )


def _names_read_by(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _what_it_changes(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign([target, *_]) | ast.Delete([target, *_]) | ast.Expr(ast.Call(target)):
            return ast.unparse(target)
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return name
    return ast.unparse(statement).partition("\n")[0]

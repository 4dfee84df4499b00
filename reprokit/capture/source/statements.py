"""The statements of one function or module, and the names that they bind."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Set
from functools import cache
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef


def first_line(node: Any) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def spans(block: list[ast.stmt], line: int) -> bool:
    return bool(block) and first_line(block[0]) <= line <= (block[-1].end_lineno or 0)


def branches_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The blocks of an if, a with or a try."""
    if isinstance(statement, ast.Try):
        handlers = [handler.body for handler in statement.handlers]
        return [statement.body, *handlers, statement.orelse, statement.finalbody]
    if isinstance(statement, ast.If):
        return [statement.body, statement.orelse]
    return [statement.body] if isinstance(statement, ast.With) else []


def statements_of(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of one scope, taken out of any if, with and try around them."""
    for statement in block:
        if branches := branches_of(statement):
            for branch in branches:
                yield from statements_of(branch)
        else:
            yield statement


@cache
def names_bound_by(statement: ast.stmt) -> Set[str]:
    if isinstance(statement, Function | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {name for target in targets for name in names_assigned_in(target)}
    return set()


@cache
def names_assigned_in(tree: ast.AST) -> Set[str]:
    """With the parameters of its functions, and at any depth."""
    nodes = list(ast.walk(tree))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}

"""Which of the user's statements have run. It is read from what they left behind, since tracing would slow the run."""

from __future__ import annotations

import ast
import contextlib
import gc
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reprokit.capture.source.code import module_imported_by
from reprokit.capture.source.conditions import is_true, places_read_by
from reprokit.capture.source.statements import Function, branches_of, spans, statements_of

_EDITS = ("add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update")


@dataclass
class Branches:
    """The body of one function or module. Its questions have three answers: True, False, and None for unknown."""

    block: list[ast.stmt]
    module: list[ast.stmt]
    values: Mapping[str, Any]
    module_values: Mapping[str, Any]
    line: int = 0  # one that is known to have been reached

    def ran(self, statement: ast.stmt) -> bool | None:
        """Whether the branches around the statement were taken."""
        is_certain = True
        for compound, branch, inner in _path(self.block, statement):
            taken = self._taken(compound, branch, inner)
            if taken is False:
                return False
            is_certain = is_certain and bool(taken)
        if is_certain:
            return True
        return self._left_a_function([statement]) if _defines_a_function(statement) else None

    def _taken(self, compound: ast.stmt, branch: list[ast.stmt], inner: ast.stmt) -> bool | None:
        if spans(branch, self.line):
            return True
        if isinstance(compound, ast.If):
            chose_body = self._chose_body(compound)
            return None if chose_body is None else chose_body == (branch is compound.body)
        if not isinstance(compound, ast.Try) or branch is compound.finalbody or not compound.handlers:
            return True
        if branch is compound.body:
            return self._raised_nothing(branch[: branch.index(inner) + 1])
        if branch is compound.orelse:
            return self._raised_nothing(compound.body)
        return self._raised_nothing(compound.body) is False or self._left_a_function(branch)

    def _chose_body(self, choice: ast.If) -> bool | None:
        if spans(choice.body + choice.orelse, self.line):
            return spans(choice.body, self.line)
        if not places_read_by(choice.test) & self._written_since(choice):
            with contextlib.suppress(Exception):
                return is_true(choice.test, self.values)
        if self._left_a_function(choice.body + choice.orelse):
            return self._left_a_function(choice.body)
        return None

    def _raised_nothing(self, block: list[ast.stmt]) -> bool | None:
        imports = [self._imported(statement) for statement in block]
        return False if False in imports else all(imports) or None

    def _imported(self, statement: ast.stmt) -> bool | None:
        if isinstance(statement, ast.Import):
            return all(sys.modules.get(alias.name) is not None for alias in statement.names)
        if not isinstance(statement, ast.ImportFrom):
            return None
        if (module := sys.modules.get(module_imported_by(statement, self.module_values) or "")) is None:
            return False
        members = getattr(module, "__dict__", {})
        if all(alias.name in members or alias.name == "*" for alias in statement.names):
            return True
        return None if hasattr(module, "__getattr__") else False

    def _left_a_function(self, block: list[ast.stmt]) -> bool:
        return any(map(_defines_a_function, block)) and any(spans(block, line) for line in self._lines_of_functions)

    @cached_property
    def _lines_of_functions(self) -> set[int]:
        """Where the module's functions start that are still alive, such as in one of torch's registries."""
        users = gc.get_referrers(self.module_values)
        return {user.__code__.co_firstlineno for user in users if type(user) is types.FunctionType}

    def _written_since(self, statement: ast.stmt) -> set[str]:
        """What may have changed once the statement started: by the rest of the block, or by another function."""
        in_order = list(_nested(self.block))
        rest = [later for later in in_order[in_order.index(statement) :] if not isinstance(later, Function)]
        functions = (node for top in self.module for node in ast.walk(top) if isinstance(node, Function))
        others = [function for function in functions if function.body is not self.block]
        return {*_written_by(rest, with_names=True), *_written_by(others, with_names=False)}


def _nested(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for branch in branches_of(statement):
            yield from _nested(branch)


def _path(block: list[ast.stmt], statement: ast.stmt) -> Iterator[tuple[ast.stmt, list[ast.stmt], ast.stmt]]:
    """Each if, with or try around the statement, outermost first, with the branch and its part that hold it."""
    for compound in block:
        for branch in branches_of(compound):
            for inner in branch:
                if statement in statements_of([inner]):
                    yield compound, branch, inner
                    yield from _path([inner], statement)


def _written_by(statements: list[Any], with_names: bool) -> Iterator[str]:
    assignable: Any = (ast.Attribute, ast.Subscript, ast.Name) if with_names else (ast.Attribute, ast.Subscript)
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.Attribute) and node.attr in _EDITS:
            yield ast.unparse(node.value)
        elif isinstance(node, assignable) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node.value if isinstance(node, ast.Subscript) else node)


def _defines_a_function(statement: ast.stmt) -> bool:
    return any(isinstance(node, Function | ast.Lambda) for node in ast.walk(statement))

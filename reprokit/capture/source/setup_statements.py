"""The statement that a replay runs to register what the program did, through loops and the user's functions."""

from __future__ import annotations

import ast
import contextlib
import re
import types
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cache

from reprokit.capture.source.project import Project, Scope, find_function
from reprokit.capture.source.statements import Function, names_assigned_in, names_bound_by, statements_of
from reprokit.model.errors import Unsupported
from reprokit.model.torch_tables import TABLE_WRITERS

_RUNS_A_MODEL = re.compile(r"\b(compile|optimize)\(")
_REGISTERS = re.compile(
    r"\b(custom_op|triton_op|impl|impl_abstract|define|(allow|disallow|substitute)_in_graph|load_library|load_inline"
    rf"|(?!{'|'.join(TABLE_WRITERS)})register_(?!buffer|parameter|module|\w*hook)\w+)\b"
)
# These only add to torch. Where a graph uses what they add, it cannot be replayed without them.
_ADDS = re.compile(
    r"\b(custom_op|triton_op|impl|impl_abstract|define|load_library|load_inline"
    r"|register_(fake|autograd|autocast|kernel|vmap|backend))\b"
)
_text_of = cache(ast.unparse)  # every compilation asks about the same statements


@dataclass(frozen=True)
class Change:
    only_adds: bool = False
    is_torchs: bool = True  # other libraries have functions called register_* too


@dataclass(frozen=True)
class SetupStatement:
    statement: ast.stmt
    scope: Scope
    changes: list[Change]
    is_direct: bool = True  # it makes them itself, and not by a call
    may_be_skipped: bool = False  # by a function that it was taken out of
    needs_locals: bool = False  # of that function

    @property
    def is_torchs(self) -> bool:
        return any(change.is_torchs for change in self.changes)


class SetupFinder:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._by_function: dict[ast.FunctionDef, list[SetupStatement]] = {}

    def statements_for(self, statement: ast.stmt, scope: Scope) -> list[SetupStatement]:
        """A function that sets torch up is called again. One that does more, as a loader does, gives up its parts."""
        if isinstance(statement, ast.For):
            return _as_one(statement, scope, self._within(statement, scope), is_direct=True)
        if change := _change_by(statement, scope):
            return [SetupStatement(statement, scope, [change])]
        if not (callee := self._callee(statement, scope)):
            return []
        function, home = callee
        if function not in self._by_function:
            self._by_function[function] = []  # for a call of itself
            self._by_function[function] = self._within(function, home)
        parts = self._by_function[function]
        direct = [part for part in parts if part.is_direct]
        adds = any(change.only_adds for part in direct for change in part.changes)
        is_entangled = home.file == scope.file and any(part.may_be_skipped or part.needs_locals for part in direct)
        if direct and (isinstance(statement, ast.Expr) or adds or is_entangled):
            return _as_one(statement, scope, parts, is_direct=False)
        return [replace(part, is_direct=False) for part in parts if part.is_torchs]

    def _callee(self, statement: ast.stmt, scope: Scope) -> tuple[ast.FunctionDef, Scope] | None:
        match statement:
            case ast.Expr(ast.Call(called)) | ast.Assign(_, ast.Call(called)):
                if isinstance(called, ast.Name) and isinstance(found := scope.binding(called.id), ast.FunctionDef):
                    return found, scope
                function = _function_named_by(called, scope)
                if function and self._project.is_local(function.__module__):
                    with contextlib.suppress(Unsupported):
                        node = find_function(function.__code__)
                        return (node, Scope.of_function(function)) if isinstance(node, ast.FunctionDef) else None
        return None

    def _within(self, whole: ast.For | ast.FunctionDef, scope: Scope) -> list[SetupStatement]:
        if _RUNS_A_MODEL.search(_text_of(whole)):
            return []
        varying = names_assigned_in(whole)
        line = (whole.end_lineno or 0) if isinstance(whole, ast.FunctionDef) else scope.line
        values = {name: value for name, value in dict(scope.values).items() if name not in varying}
        inside = Scope(scope.file, line, values)
        found = [(inner, part) for inner in statements_of(whole.body) for part in self.statements_for(inner, inside)]
        if not found:
            return []
        branches = replace(scope.branches(), block=whole.body, values=values, line=0)
        local_names = set(varying).union(
            *(names_bound_by(s) for s in statements_of(whole.body) if not _is_an_import(s))
        )
        return [
            replace(
                part,
                may_be_skipped=part.may_be_skipped or ran is None or _may_return_before(inner, whole),
                needs_locals=part.needs_locals or (part.statement is inner and _uses(inner, local_names)),
            )
            for inner, part in found
            if (ran := branches.ran(inner)) is not False
        ]


def _change_by(statement: ast.stmt, scope: Scope) -> Change | None:
    """Return what a statement registers by the function that it calls, or by its decorators."""
    callees = statement.decorator_list if isinstance(statement, Function | ast.ClassDef) else []
    if isinstance(statement, ast.Assign | ast.Expr) and isinstance(statement.value, ast.Call):
        callees = [statement.value.func]
    if not _REGISTERS.search(called := " ".join(map(_text_of, callees))):
        return None
    only_adds = bool(_ADDS.search(called))
    names = (node.id for callee in callees for node in ast.walk(callee) if isinstance(node, ast.Name))
    return Change(only_adds, is_torchs=only_adds or any(map(scope.is_from_torch, names)))


def _as_one(statement: ast.stmt, scope: Scope, parts: list[SetupStatement], is_direct: bool) -> list[SetupStatement]:
    """A replay runs it whole, and takes its branches itself."""
    changes = [change for part in parts for change in part.changes]
    return [SetupStatement(statement, scope, changes, is_direct)] if changes else []


def _function_named_by(node: ast.expr, scope: Scope) -> types.FunctionType | None:
    """Only through modules, since asking another object for an attribute may run the user's code."""
    names, held = _text_of(node).split("."), scope.values
    for name in names[:-1]:
        held = vars(module) if isinstance(module := held.get(name), types.ModuleType) else {}
    return function if type(function := held.get(names[-1])) is types.FunctionType else None


def _is_an_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _uses(statement: ast.stmt, names: Set[str]) -> bool:
    read = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return bool((read - names_assigned_in(statement)) & names)


def _may_return_before(statement: ast.stmt, whole: ast.For | ast.FunctionDef) -> bool:
    earlier = (other for other in statements_of(whole.body) if other.lineno < statement.lineno)
    return any(
        isinstance(node, ast.Return)
        for other in earlier
        if not isinstance(other, ast.FunctionDef | ast.ClassDef)
        for node in ast.walk(other)
    )

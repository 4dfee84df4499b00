"""Statements of the user's that register something in torch: custom ops, backends and patterns."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from reprokit import compat
from reprokit.capture.source.definitions import MOST_LINES, Definitions
from reprokit.capture.source.project import Scope, is_cell
from reprokit.capture.source.setup_statements import SetupFinder, SetupStatement
from reprokit.capture.source.statements import statements_of
from reprokit.model.graph import Graph
from reprokit.model.origins import is_basic


def carry_registrations(definitions: Definitions, on_note: Callable[[str], None]) -> None:
    """Carry those that are in effect. The reducer drops those that the failure does not need."""
    finder = SetupFinder(definitions.project)
    passed = list(_passed_statements(definitions))
    found = [
        (setup, statement, scope) for statement, scope in passed for setup in finder.statements_for(statement, scope)
    ]
    in_effect = [setup for setup, statement, scope in found if _has_run(setup, statement, scope, on_note)]
    for setup in sorted(in_effect, key=lambda setup: not setup.is_torchs):  # those must not run out of lines
        if any(change.only_adds for change in setup.changes):  # a graph may need any one of a library's many ops
            definitions.lines_left = MOST_LINES
        is_carried = not setup.needs_locals and definitions.attempt(partial(_carry, definitions, setup))
        if not is_carried and setup.is_torchs:
            on_note(f"{_place_of(setup)} changes torch, but cannot be copied. Tests and repros leave it out.")
    definitions.lines_left = MOST_LINES


def _carry(definitions: Definitions, setup: SetupStatement) -> bool:
    definitions.carry(setup.statement, setup.scope)
    return True


def _place_of(setup: SetupStatement) -> str:
    return f"{os.path.basename(setup.scope.file)}:{setup.statement.lineno}"


def _passed_statements(definitions: Definitions) -> Iterator[tuple[ast.stmt, Scope]]:
    """Those of the user's modules and running functions that the program is past, in their order."""
    running = {scope.file: scope.line for scope in definitions.scopes if len(scope.blocks()) == 1}
    modules = [Scope.of_module(module) for module in definitions.project.modules()]
    modules = [replace(scope, line=running.get(scope.file, 0)) for scope in modules]
    seen: set[ast.stmt] = set()
    for scope in [*modules, *reversed(definitions.scopes)]:
        in_notebook = is_cell(scope.file) and len(scope.blocks()) == 1  # where each cell counts its lines anew
        reached = scope.line if scope.line and not in_notebook else sys.maxsize
        for statement in statements_of(scope.blocks()[0]):
            if (statement.end_lineno or 0) < reached and statement not in seen:
                seen.add(statement)
                yield statement, scope


def _has_run(setup: SetupStatement, statement: ast.stmt, scope: Scope, on_note: Callable[[str], None]) -> bool:
    """The statement is the setup's own, or the call that it was found through."""
    ran = scope.branches().ran(statement)
    if ran is None or (ran and setup.may_be_skipped):
        # Without a pattern, a failure is still seen in the program's own results. With one too many, it is made up.
        ran = all(change.only_adds for change in setup.changes)
        on_note(
            f"It is not known whether {_place_of(setup)} ran, which changes torch."
            f" Tests and repros {'include it' if ran else 'leave it out'}."
        )
    return ran


def import_packages(definitions: Definitions) -> None:
    """Import what the script imports from other packages, since any of them may register an op or a backend."""
    for module in definitions.project.modules():
        for statement in Scope.of_module(module).blocks()[0]:
            _import_installed(definitions, _imported_by(statement))


@cache
def _imported_by(statement: ast.stmt) -> list[str]:
    names: list[str] = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
    return [name for name in names if not is_basic(name, "numpy")]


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
        if name in sys.modules and definitions.project.is_installed(name.partition(".")[0]):
            definitions.add(f"import {name}", "import")

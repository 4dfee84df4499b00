"""Edit the syntax of the user's code so that it can stand in a repro."""

from __future__ import annotations

import ast
import copy
import importlib.util
import symtable
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from reprokit.capture.source.statements import Function
from reprokit.model.graph import Location


def free_names(source: str) -> list[str]:
    """The module-level names that this code uses."""
    # To symtable, `name += 1` only assigns the name.
    updated = {ast.unparse(node.target) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.AugAssign)}

    def collect(table: symtable.SymbolTable) -> list[str]:
        symbols = [symbol for symbol in table.get_symbols() if symbol.is_global()]
        in_function = table.get_type() != "module"
        own = [s.get_name() for s in symbols if in_function or s.is_referenced() or s.get_name() in updated]
        return own + [name for child in table.get_children() for name in collect(child)]

    return list(dict.fromkeys(collect(symtable.symtable(source, "definition", "exec"))))


def renamed(tree: Any, names: Mapping[str, str]) -> Any:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [names.get(name, name) for name in node.names]
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
    if isinstance(tree, Function | ast.ClassDef):
        tree.name = names.get(tree.name, tree.name)
    return tree


def out_of_its_module(tree: Any, values: Mapping[str, Any]) -> Any:
    """Return a copy without docstrings of functions and without relative imports. `values` are its module's."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, Function):
            node.body = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()]
        elif isinstance(node, ast.ImportFrom) and (module := module_imported_by(node, values)):
            node.module, node.level = module, 0
    return tree


def quote_annotations(tree: ast.AST, is_unbound: Callable[[str], bool]) -> None:
    """Make strings of those that could not be evaluated, as with a name that only type checkers import."""
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if annotation := getattr(node, field, None):
                names = (each.id for each in ast.walk(annotation) if isinstance(each, ast.Name))
                if any(map(is_unbound, names)):
                    setattr(node, field, ast.Constant(ast.unparse(annotation)))


def module_imported_by(statement: ast.ImportFrom, values: Mapping[str, Any]) -> str | None:
    try:
        return importlib.util.resolve_name("." * statement.level + (statement.module or ""), values.get("__package__"))
    except ImportError:
        return None


def indented(text: str) -> str:
    return textwrap.indent(text, "    ", lambda line: True)


def factory(name: str, cells: Iterable[str], definition: str, inner: str) -> str:
    """Return a function that makes the closure `inner`, since one definition can give several."""
    return f"def {name}({', '.join(cells)}):\n{indented(definition)}\n    return {inner}"


def body_of(function: Function | ast.Lambda) -> list[ast.stmt]:
    if isinstance(function, ast.Lambda):
        return [ast.copy_location(ast.Return(function.body), function)]
    return function.body


def locations(body: Iterable[ast.stmt], file: str) -> Iterator[Location]:
    """Yield where each statement stands, at any depth."""
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.stmt) and not isinstance(node, ast.Pass | ast.Try):
            yield Location(file, node.lineno, ast.unparse(node).partition("\n")[0])

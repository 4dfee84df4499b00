"""Carry the user's source into a repro, with all that it refers to."""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import os
import re
import sys
import types
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from reprokit import compat
from reprokit.capture.source.code import (
    factory,
    free_names,
    module_imported_by,
    out_of_its_module,
    quote_annotations,
    renamed,
)
from reprokit.capture.source.imports import import_statement, importable, module_members, needs_import
from reprokit.capture.source.objects import Objects, inline_tensor
from reprokit.capture.source.project import Project, Scope, find_class, find_function
from reprokit.capture.source.recipes import is_record
from reprokit.capture.source.statements import Function, names_bound_by
from reprokit.capture.source.surroundings import COMMAND_LINE, WithCommandLine, variables_read_by
from reprokit.capture.source.wrappers import own_function, stands_in_for_torch
from reprokit.compat.origins import is_outside_torch
from reprokit.compat.static import closure_of
from reprokit.model.case import Statement
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Namer
from reprokit.model.header import PREDICATE_NAME
from reprokit.model.torch_tables import TABLE_WRITERS
from reprokit.render.expressions import Expressions
from reprokit.render.repro import REBUILD

# What a repro defines itself. The user's names step aside for these.
_TAKEN = frozenset(
    {"torch", "Repro", "run", "make_args", "rebuild", "DATA", "under_test", "compiled", "expected", "actual"}
    | {"call", "error", "watchdog", "attempt", "status", "give_up", "fact", "exported", "as_graph", "guards", "result"}
    | {PREDICATE_NAME, "Holder", "then_called_again", "results", "seed", "cotangent"}
    | {"checkpointed", "saved_and_loaded"}
    | {"measure", "seconds", "megabytes", "is_a_cost", "text"}
)
MOST_LINES = 5000  # one patch by a library that is run from its checkout may refer to all of it
_COMPILE_DECORATOR = re.compile(r"\b(compile|optimize)\b")


def _without_decorators(node: Any, values: Mapping[str, Any]) -> Any:
    """A copy that does not compile or register itself. Its entry travels as a patch, if it is still in effect."""
    node = out_of_its_module(node, values)
    for function in (inner for inner in ast.walk(node) if isinstance(inner, Function)):
        function.decorator_list = [d for d in function.decorator_list if not _COMPILE_DECORATOR.search(ast.unparse(d))]
    if isinstance(node, Function):
        node.decorator_list = [d for d in node.decorator_list if not any(w in ast.unparse(d) for w in TABLE_WRITERS)]
    return node


class Definitions:
    def __init__(self, project: Project, scopes: list[Scope], argv: list[str] | None = None) -> None:
        """`argv` is the program's, which only its own process knows."""
        self.project, self.scopes = project, scopes
        self._command_line = [os.path.basename(argv[0]), *argv[1:]] if argv else None
        self.statements: list[Statement] = []
        # All scopes flow into one module, so a name that means two things gets a second spelling.
        self._aliases: dict[Hashable, str] = {("torch", id(torch)): "torch"}
        self._bound: set[str] = {"torch"}
        self._carried: set[Hashable] = set()
        self._open_closures: set[int] = set()
        self.lines_left = MOST_LINES  # what was copied in vain counts too
        self.original_of: Callable[[Any], tuple[str, str] | None] = lambda value: None

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        before = {name: copy.copy(value) for name, value in vars(self).items() if name not in ("project", "lines_left")}
        try:
            yield
        except (Unsupported, SyntaxError):
            vars(self).update(before)
            raise

    def attempt(self, action: Callable[[], Any]) -> Any:
        """Do all of it or, if it is not supported, none."""
        with contextlib.suppress(Unsupported, SyntaxError), self.all_or_none():
            return action()
        return None

    def add(self, text: str, role: str = "definition") -> None:
        if Statement(text, role) not in self.statements:
            self.statements.append(Statement(text, role))

    def import_module(self, module: str) -> None:
        if needs_import(module):
            self.add(f"import {module}", "import")

    def spell(self, value: Any) -> str:
        """An expression for a live value."""
        return Expressions().value(Objects(self).data(value))

    def spell_setting(self, value: Any) -> str:
        """As `spell`, but an object such as a pass is made again from its attributes, if no variable holds it."""
        if not (text := self.attempt(lambda: self.spell(value))):
            text = Expressions().value(Objects(self, inline_tensor).data(value))
            if "rebuild(" in text:
                self.add(REBUILD)
        return str(text)

    def alias(self, name: str, scope: Scope) -> str:
        key = (name, id(scope.values[name]) if name in scope.values else scope.file)
        if key not in self._aliases:
            self._aliases[key] = Namer([*_TAKEN, *self._aliases.values()]).fresh(name)
        return self._aliases[key]

    def carry(self, statement: ast.stmt, scope: Scope) -> None:
        """Add a statement of the user's, after all that it needs."""
        own = {name: self.alias(name, scope) for name in names_bound_by(statement)}
        if (key := (statement, frozenset(own.values()))) not in self._carried:  # a factory's runs many times
            self._carried.add(key)
            self._bound.update(own.values())
            self.add(self.source(statement, scope, own))

    def source(self, node: Any, scope: Scope, own: Mapping[str, str] | None = None) -> str:
        """The code as it stands in a repro. What it refers to is added."""
        if (lines := node.end_lineno - node.lineno + 1) > self.lines_left:
            raise Unsupported(f"it needs over {MOST_LINES:,} lines of code that is not installed")
        self.lines_left -= lines
        quote_annotations(node := _without_decorators(node, scope.values), scope.is_unbound_global)
        if isinstance(node, Function):
            node.body = [ast.Global(line.names) if isinstance(line, ast.Nonlocal) else line for line in node.body]
        if self._command_line:
            node = (rewriter := WithCommandLine()).visit(node)
            if rewriter.is_used:
                self.add(f"{COMMAND_LINE} = {self._command_line!r}")
        names = [name for name in free_names(ast.unparse(node)) if name != COMMAND_LINE or name in scope.values]
        return ast.unparse(renamed(node, {**self.require(node, names, scope), **(own or {})}))

    def require(self, tree: ast.AST, names: list[str], scope: Scope) -> dict[str, str]:
        """Bind the names that this code uses, and return their spellings."""
        for name, value in variables_read_by(tree):
            self.add("import os", "import")
            self.add(f"os.environ[{name!r}] = {value!r}")
        wanted = [n for n in names if not n.startswith("__") and (n in scope.values or not hasattr(builtins, n))]
        aliases = {name: self.bind(name, scope) for name in wanted}
        for (root, *path), owner, is_submodule in module_members(tree, {n: scope.values.get(n) for n in aliases}):
            if self.project.is_local(owner.__name__):
                member = "types.SimpleNamespace()" if is_submodule else self.bind(path[-1], Scope.of_module(owner))
                self.add(f"{'.'.join([aliases[root], *path])} = {member}")
            elif is_submodule:
                self.import_module(f"{owner.__name__}.{path[-1]}")
        return aliases

    def bind(self, name: str, scope: Scope) -> str:
        """Make the name mean in the repro what it means here, and return its spelling."""
        alias = self.alias(name, scope)
        if alias in self._bound:
            return alias
        self._bound.add(alias)
        statement, value = scope.binding(name), scope.values.get(name)
        home = sys.modules.get(scope.values.get("__name__", ""))
        if isinstance(value, types.ModuleType):
            self._bind_module(alias, value)
        elif value is sys.argv and self._command_line:
            self.add(f"{alias} = {self._command_line!r}")
        elif name not in scope.values:  # a local of a function that has returned
            if statement is None:
                raise Unsupported(f"the name {name} cannot be resolved")
            self.carry(statement, scope)
        elif origin := _imported_from(name, statement, scope):
            self._bind_member(alias, *origin)
        elif home and not self.project.is_local(home.__name__) and vars(home).get(name, ...) is value:
            self._bind_member(alias, home, name)
        elif statement is None and value is not None and type(value) is torch.library.Library:  # bound by a `with`
            self.add(f"{alias} = torch.library.Library{(value.ns, value.kind, value.dispatch_key)!r}")
        elif isinstance(statement, Function | ast.ClassDef):
            self.carry(statement, _with_closure(scope, value))
        elif statement and isinstance(value, dict | list | set) and scope.is_from_torch(name):
            self.carry(statement, scope)  # torch would not see what is done to a copy of its table
        else:
            self._bind_value(alias, value, statement, scope)
        return alias

    def _bind_module(self, alias: str, module: types.ModuleType) -> None:
        if self.project.is_local(module.__name__):
            self.add("import types", "import")
            self.add(f"{alias} = types.SimpleNamespace()")
        elif module.__name__.startswith("torch.ops"):  # a namespace of operators, which no import finds
            self.add(f"{alias} = {module.__name__}")
        else:
            self.add(import_statement(module.__name__, alias), "import")

    def _bind_member(self, alias: str, module: types.ModuleType, name: str) -> None:
        if not self.project.is_local(module.__name__):
            self.add(f"from {module.__name__} {import_statement(name, alias)}", "import")
            return
        self._bound.discard(alias)  # under one name, the two are the same binding
        if (original := self.bind(name, Scope.of_module(module))) != alias:
            self._bound.add(alias)
            self.add(f"{alias} = {original}")

    def _bind_value(self, alias: str, value: Any, statement: ast.stmt | None, scope: Scope) -> None:
        """Plain data goes as it is now. Other objects are made the way the user made them."""
        objects = Objects(self, plain_only=statement is not None and not is_record(value))
        before = len(self.statements)
        text = self.attempt(lambda: Expressions().value(objects.data(value)))
        # An object that is known only by this variable is spelled as it, with nothing that defines it.
        is_defined = text and isinstance(value, types.FunctionType | type) and len(self.statements) > before
        if text not in (None, alias):
            self.add(f"{alias} = {text}")
        elif statement is not None and not is_defined:
            self.carry(statement, scope)
        elif not is_defined:
            raise Unsupported(f"{alias}, a {type(value).__name__}, cannot be copied into a repro")

    def variable_holding(self, value: Any) -> str | None:
        """For callable objects, such as custom ops and backends, which only their own statement can make."""
        for scope in [*self.scopes, *map(Scope.of_module, self.project.modules())]:
            for name, held in list(scope.values.items()):
                if held is value and scope.binding(name):
                    return self.bind(name, scope)
        return None

    def reference(self, value: Any) -> str:
        """An expression for a function or a class."""
        if original := self.original_of(value):
            return self._kept_original(value, *original)
        name, module = getattr(value, "__name__", ""), sys.modules.get(getattr(value, "__module__", None) or "")
        local = module is not None and self.project.is_local(module.__name__)
        if not local and (found := importable(value)) and not stands_in_for_torch(value):
            self.import_module(found[0])
            return found[1]
        if module and local and vars(module).get(name) is value:
            return self.bind(name, Scope.of_module(module))
        if module and local and isinstance(value, type):
            return self._carry_nested(*find_class(value, module), value)
        function = own_function(value)
        home = function.__globals__.get("__name__") if isinstance(function, types.FunctionType) else None
        if not self.project.is_local(home) and (text := self.variable_holding(value)):
            return text
        if home and not home.startswith("torch.") and is_outside_torch(function):
            node, scope = find_function(function.__code__), Scope.of_function(function)
            return self.attempt(lambda: self._closure(function, node, scope)) or self._carry_nested(node, scope, value)
        raise Unsupported(f"{name or type(value).__name__} cannot be imported or copied into a repro")

    def _kept_original(self, value: Any, module: str, expression: str) -> str:
        self.import_module(module)
        name = re.sub(r"\W", "", f"original_{getattr(value, '__name__', '')}")
        name = self.alias(name, Scope("", 0, {name: value}))
        self.add(f"{name} = {expression}")
        return name

    def decorated(self, function: types.FunctionType) -> str:
        """The name of what its decorators make of this function, such as a Triton kernel."""
        if "<locals>" not in function.__qualname__ and (module := sys.modules.get(function.__module__)):
            return self.bind(function.__name__, Scope.of_module(module))
        return self._carry_nested(find_function(function.__code__), Scope.of_function(function), function)

    def _carry_nested(self, node: Any, scope: Scope, value: Any) -> str:
        """Something that was defined inside a function moves to the top, and the variables around it too."""
        if isinstance(node, ast.Lambda):
            return f"({self.source(node, scope)})"
        scope = _with_closure(replace(scope, values=ChainMap({node.name: value}, scope.values)), value)  # type: ignore[arg-type]
        self.carry(node, scope)
        return self.alias(node.name, scope)

    def _closure(self, function: types.FunctionType, node: Function | ast.Lambda, scope: Scope) -> str:
        """A function that closes over variables comes from a factory, since one definition can give several."""
        cells = {name: value for name, value in closure_of(function).items() if value is not function}
        if not cells or id(function) in self._open_closures:
            raise Unsupported("it needs no factory, or cannot have one")
        self._open_closures.add(id(function))
        arguments = ", ".join(f"{name}={self.spell(value)}" for name, value in cells.items())
        self._open_closures.discard(id(function))
        outside = replace(scope, values=function.__globals__)
        if isinstance(node, ast.Lambda):
            maker = ast.parse(f"lambda {', '.join(cells)}: {ast.unparse(node)}", mode="eval").body
            return f"({self.source(maker, outside)})({arguments})"
        name = self.alias(f"make_{node.name}", replace(scope, values={}))
        text = factory(name, cells, ast.unparse(_without_decorators(node, scope.values)), node.name)
        self.add(self.source(ast.parse(text).body[0], outside))
        return f"{name}({arguments})"


def _imported_from(name: str, statement: ast.stmt | None, scope: Scope) -> tuple[types.ModuleType, str] | None:
    if not isinstance(statement, ast.ImportFrom):
        return None
    module = sys.modules.get(module_imported_by(statement, scope.values) or "")
    original = next(alias.name for alias in statement.names if (alias.asname or alias.name) == name)
    return (module, original) if module and getattr(module, original, None) is scope.values[name] else None


def _with_closure(scope: Scope, value: Any) -> Scope:
    members = (
        [getattr(member, "__func__", member) for member in vars(value).values()] if isinstance(value, type) else []
    )
    functions = [
        f for f in (own_function(compat.dynamo.uncompiled(value)), *members) if isinstance(f, types.FunctionType)
    ]
    closures = [closure_of(function) for function in functions if function.__code__.co_filename == scope.file]
    return replace(scope, values=ChainMap(*closures, scope.values))  # type: ignore[arg-type]

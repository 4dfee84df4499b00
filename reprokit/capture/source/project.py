"""The user's own source: which modules a repro must carry, and where a name in them is bound."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import os
import re
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from reprokit.capture.source.branches import Branches
from reprokit.capture.source.statements import (
    Function,
    first_line,
    names_assigned_in,
    names_bound_by,
    spans,
    statements_of,
)
from reprokit.compat.static import closure_of, is_a
from reprokit.model.errors import Unsupported
from reprokit.model.origins import is_basic
from reprokit.model.quiet import parse_quietly

_CODE = (types.FunctionType, types.ModuleType, type, functools.partial)
_CONSTANTS = (str, int, float, type(None))
_SEE_THE_LOCALS = frozenset({"locals", "vars", "exec", "eval", "f_locals"})
_IS_A_LAUNCHER = re.compile(r"-packages/|/bin/[^/.]+$")  # as `python -m pytest` and `pytest` are


@cache
def parse(file: str) -> ast.Module:
    try:
        return parse_quietly(
            Path(file).read_bytes() if os.path.isfile(file) or not is_cell(file) else _cell_source(file)
        )
    except (OSError, SyntaxError):
        raise Unsupported(f"the source of {file} cannot be read") from None


@cache
def nodes_in(file: str, kinds: Any) -> list[Any]:
    return [node for node in ast.walk(parse(file)) if isinstance(node, kinds)]


@cache
def _functions_around(file: str, line: int) -> list[Function]:
    """Innermost first."""
    around = [node for node in nodes_in(file, Function) if node.lineno < line <= (node.end_lineno or 0)]
    return sorted(around, key=lambda function: -function.lineno)


def is_cell(file: str) -> bool:
    """A notebook's cells have names, and their source is in linecache."""
    return bool(re.search(r"^<ipython-input-|ipykernel_\d+|^<python-input-", file)) and file in linecache.cache


def _cell_source(file: str) -> str:
    return re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", "".join(linecache.getlines(file)))


def cells() -> list[str]:
    """In the order in which they ran."""
    return [file for file in list(linecache.cache) if is_cell(file)]


def find_function(code: types.CodeType) -> Function | ast.Lambda:
    nodes = nodes_in(code.co_filename, Function | ast.Lambda)
    found = [
        n for n in nodes if getattr(n, "name", "<lambda>") == code.co_name and first_line(n) == code.co_firstlineno
    ]
    if len(found) > 1:  # several lambdas on a line
        found = [node for node in found if _compiles_to(node, code)]
    if not found:
        raise Unsupported(f"the source of {code.co_name} cannot be found")
    return found[0]


def _compiles_to(node: Function | ast.Lambda, code: types.CodeType) -> bool:
    def traits(code: types.CodeType) -> Any:
        constants = [traits(value) if isinstance(value, types.CodeType) else repr(value) for value in code.co_consts]
        # A method call on an imported module compiles differently in its own file, so only operators are compared.
        operators = [
            step.opname + step.argrepr
            for step in dis.get_instructions(code)
            if re.match("BINARY|UNARY|COMPARE", step.opname)
        ]
        return code.co_varnames, code.co_names, constants, operators

    inner: Any = compile(f"lambda {', '.join(code.co_freevars)}: {ast.unparse(node)}", "", "eval")
    for _ in range(2):
        inner = [value for value in inner.co_consts if isinstance(value, types.CodeType)][-1]
    return bool(traits(inner) == traits(code))


def find_class(cls: type, module: types.ModuleType) -> tuple[ast.ClassDef, Scope]:
    for file in [module.__file__] if getattr(module, "__file__", None) else cells()[::-1]:
        for node in nodes_in(str(file), ast.ClassDef):
            if node.name == cls.__name__:
                return node, Scope(str(file), first_line(node), vars(module))
    raise Unsupported(f"the source of {cls.__name__} cannot be found")


@dataclass(frozen=True)
class Scope:
    """A place in the user's source, with the live values of the names that are visible there."""

    file: str
    line: int  # 0 for the module itself
    values: Mapping[str, Any]

    @classmethod
    def of_frame(cls, frame: types.FrameType) -> Scope:
        return cls(frame.f_code.co_filename, frame.f_lineno, ChainMap(_locals_of(frame), frame.f_globals))

    def without_data(self) -> Scope:
        """Let go of a frame's tensors and models, so that this scope can be kept. Returns it."""
        assert isinstance(self.values, ChainMap)
        own = self.values.maps[0]
        if code := {name: value for name, value in own.items() if is_a(value, _CODE)}:  # a closure may hold anything
            self.values.maps.insert(1, weakref.WeakValueDictionary(code))
        for name in [name for name, value in own.items() if not is_a(value, _CONSTANTS)]:
            del own[name]
        return self

    @classmethod
    def of_module(cls, module: types.ModuleType) -> Scope:
        return cls(getattr(module, "__file__", None) or "".join(cells()[-1:]), 0, vars(module))

    @classmethod
    def of_function(cls, function: types.FunctionType) -> Scope:
        code = function.__code__
        return cls(code.co_filename, code.co_firstlineno, ChainMap(closure_of(function), function.__globals__))

    def blocks(self) -> list[list[ast.stmt]]:
        """The bodies of the functions around this place, innermost first, and then the module's."""
        return [function.body for function in _functions_around(self.file, self.line)] + [_top(self.file)]

    def branches(self, depth: int = 0) -> Branches:
        """What has run in one of the `blocks`."""
        *own, module_values = _layers(self.values)
        functions, top = _functions_around(self.file, self.line)[depth:], _top(self.file)
        # A local that is gone must not be mistaken for a global of its name.
        local_names = {name for function in functions for name in names_assigned_in(function)}
        visible = {name: value for name, value in module_values.copy().items() if name not in local_names}
        values = ChainMap(*own, visible) if functions else visible
        line = 0 if is_cell(self.file) and not functions else self.line  # each cell counts its lines anew
        return Branches(functions[0].body if functions else top, top, values, module_values, line)

    def binding(self, name: str) -> ast.stmt | None:
        """The statement that gave the name its value."""
        for depth, block in enumerate(self.blocks()):
            found = [statement for statement in statements_of(block) if name in names_bound_by(statement)][::-1]
            if len(found) > 1:
                lines = [
                    code.co_firstlineno for code in _code_of(self.values.get(name)) if code.co_filename == self.file
                ]
                own = [statement for statement in found if any(spans([statement], line) for line in lines)]
                branches = self.branches(depth)
                return next((statement for statement in own or found if branches.ran(statement) is not False), found[0])
            if found:
                return found[0]
        return None

    def is_unbound_global(self, name: str) -> bool:
        """Tell whether the module has a statement for the name that has not run."""
        return name not in self.values and self.binding(name) in list(statements_of(_top(self.file)))

    def is_from_torch(self, name: str, seen: frozenset[str] = frozenset()) -> bool:
        """Tell whether a name means a part of torch, through imports and aliases."""
        if isinstance(value := self.values.get(name), types.ModuleType):
            return value.__name__.partition(".")[0] == "torch"
        match self.binding(name):
            case ast.ImportFrom(module, _, 0):
                return str(module).partition(".")[0] == "torch"
            case ast.Import(aliases):
                return next((each.name for each in aliases if each.asname == name), name).partition(".")[0] == "torch"
            case ast.Assign([ast.Name()], ast.Attribute() as other) if name not in seen:
                root = re.split(r"[.[]", ast.unparse(other))[0]
                return self.is_from_torch(root, seen | {name})
        return False


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading `f_locals` fills the very dict that `locals()` returns, and the frame keeps that."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    if not _SEE_THE_LOCALS.isdisjoint(code.co_names) and not sys.getprofile():
        return {}
    shared = frame.f_locals
    values = dict(shared)
    # Tensors that the program lets go must not stay in it. If anyone else holds it, it is theirs to read.
    if sys.getrefcount(shared) <= 3 and not (sys.getprofile() or frame.f_trace):
        shared.clear()
    return values


def _layers(values: Any) -> list[Any]:
    return [layer for inner in values.maps for layer in _layers(inner)] if isinstance(values, ChainMap) else [values]


def _code_of(value: Any) -> list[types.CodeType]:
    """Of a function, or of a class's methods."""
    members = list(vars(value).values()) if isinstance(value, type) else [value]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, types.FunctionType)]
    return [function.__code__ for function in functions if isinstance(function, types.FunctionType)]


def _top(file: str) -> list[ast.stmt]:
    """A notebook's cells are one module. Those that do not parse never ran."""
    if not is_cell(file):
        return parse(file).body
    body: list[ast.stmt] = []
    for cell in cells():
        with contextlib.suppress(Unsupported):
            body += parse(cell).body
    return body


class Project:
    """A module is local if it cannot be imported from an empty folder. Local code travels in the repro."""

    def __init__(self, installed_path: list[str] | None = None) -> None:
        """Without `installed_path`, none of the user's code may have run yet."""
        self._installed_path = installed_path or list(sys.path)
        loaded = list(sys.modules)
        self._preloaded = {n for n in loaded if not installed_path or is_basic(n, "sitecustomize")} - {"__main__"}
        self._installed: dict[str, bool] = {}
        self._of_packages: set[str] = set()  # modules that are known to be installed
        self._is_users_file: dict[tuple[str, Any], bool] = {}

    def is_local(self, module_name: str | None) -> bool:
        if (
            not module_name
            or module_name in self._preloaded
            or not getattr(sys.modules.get(module_name), "__spec__", True)
        ):
            return module_name not in self._preloaded and (_has_source(module_name) or _is_typed_in(module_name))
        if module_name in ("__main__", "__mp_main__"):
            return _has_source("__main__")
        top = module_name.partition(".")[0]
        if top in self._preloaded or (top in sys.modules and self.is_installed(top)):
            self._of_packages.add(module_name)
            return False
        return top in sys.modules

    def is_installed(self, top: str) -> bool:
        """Tell whether a repro can import this loaded package. It cannot one that another has put on the path."""
        if top not in self._installed:
            self._installed[top] = self._found_without_script(top)
        return self._installed[top]

    def _found_without_script(self, top: str) -> bool:
        # The program's other threads use sys.path too, so it is not swapped. Editable installs have their own finders.
        editable = [finder for finder in sys.meta_path if "editable" in repr(finder).lower()]
        try:
            specs = (finder.find_spec(top, None) for finder in editable)
            spec = PathFinder.find_spec(top, self._installed_path) or next(filter(None, specs), None)
        except ImportError:
            spec = None
        loaded = getattr(sys.modules[top], "__spec__", None)  # a program may put None or a stub there
        return spec is not None and spec.origin == getattr(loaded, "origin", None)

    def modules(self) -> list[types.ModuleType]:
        """The local modules, the script last."""
        names = [name for name in list(sys.modules) if name not in self._of_packages and name not in self._preloaded]
        names = [name for name in names if name != "__main__"]
        found = [sys.modules[name] for name in [*names, "__main__"] if self.is_local(name) and _has_source(name)]
        return list(dict.fromkeys(found))

    def live_scopes(self) -> list[Scope]:
        """The local frames that are running now, innermost first."""
        scopes, frame = [], inspect.currentframe()
        while frame:
            if self.is_local(frame.f_globals.get("__name__")) and is_readable(frame.f_code.co_filename):
                scopes.append(Scope.of_frame(frame))
            frame = frame.f_back
        return scopes

    def running_line(self, otherwise: str | None) -> tuple[str, int | None]:
        """Return the innermost running line of a local file, else `otherwise`, else the library's line."""
        frame, foreign = sys._getframe(1), None
        while True:
            file, name = frame.f_code.co_filename, frame.f_globals.get("__name__")
            if (key := (file, name)) not in self._is_users_file:
                self._is_users_file[key] = self.is_local(name) and is_readable(file)
            if self._is_users_file[key]:
                return file, frame.f_lineno
            if not foreign and not is_basic(str(name), "sitecustomize"):
                foreign = file, frame.f_lineno
            if frame.f_back is None:
                return (otherwise, None) if otherwise else foreign or ("the call", None)
            frame = frame.f_back


def is_readable(file: str) -> bool:
    return os.path.isfile(file) or is_cell(file)


def _has_source(module_name: str | None) -> bool:
    if module_name == "__main__" and cells():
        return True
    file = getattr(sys.modules.get(module_name or ""), "__dict__", {}).get("__file__")
    if module_name == "__main__" and isinstance(file, str) and _IS_A_LAUNCHER.search(file):
        return False
    return isinstance(file, str) and os.path.isfile(file) and not file.endswith((".so", ".pyd", ".pyc"))


def _is_typed_in(module_name: str | None) -> bool:
    return module_name == "__main__" and not hasattr(sys.modules["__main__"], "__file__")

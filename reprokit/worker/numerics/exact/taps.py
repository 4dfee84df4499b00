"""Have a generated wrapper hand over its buffers as it runs. The kernels and the cached file stay the same."""

from __future__ import annotations

import ast
import contextlib
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

_TAP = "_reprokit_tap"
_LAUNCH_NOTHING = ("empty", "reinterpret_tensor", "alloc_from_pool", "assert")

_receivers: list[Callable[[str, Any], None]] = []


@contextlib.contextmanager
def received(receive: Callable[[str, Any], None]) -> Iterator[None]:
    _receivers.append(receive)
    try:
        yield
    finally:
        _receivers.pop()


def _hand_over(name: str, buffer: Any) -> None:
    for receive in _receivers[-1:]:
        receive(name, buffer)


def install(source: str, names: dict[str, Any], buffers: Collection[str]) -> dict[str, str]:
    """Change the functions of the module whose globals are `names`. Returns the kernel that writes each buffer."""
    kernels: dict[str, str] = {}
    names[_TAP] = _hand_over
    for definition, function in _functions(ast.parse(source).body, names):
        if _add_taps(definition, buffers, kernels):
            module = ast.fix_missing_locations(ast.Module([definition], []))
            constants = compile(module, function.__code__.co_filename, "exec").co_consts
            function.__code__ = next(each for each in constants if isinstance(each, types.CodeType))
    return kernels


def kernel_sources(source: str) -> dict[str, str]:
    """Return the code of each kernel, by its name. Equal C++ kernels have different names."""
    defined = (node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    return {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in defined}


def _functions(block: list[ast.stmt], names: Any) -> Iterator[tuple[ast.FunctionDef, types.FunctionType]]:
    for node in block:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node.body, vars(names[node.name]))
        elif isinstance(node, ast.FunctionDef) and isinstance(names.get(node.name), types.FunctionType):
            yield node, names[node.name]


def _add_taps(function: ast.FunctionDef, buffers: Collection[str], kernels: dict[str, str]) -> bool:
    """Tap a buffer after the last launch that names it. One that is overwritten in place has a new name by then."""
    last: dict[str, tuple[list[ast.stmt], ast.stmt]] = {}
    for block, statement in _statements(function.body):
        if kernel := _launched_by(statement, kernels):
            for name in (node.id for node in ast.walk(statement) if isinstance(node, ast.Name)):
                kernels.setdefault(name, kernel)
                last[name] = block, statement
    for name in (tapped := sorted(last.keys() & buffers, reverse=True)):
        block, statement = last[name]
        call = ast.Call(ast.Name(_TAP, ast.Load()), [ast.Constant(name), ast.Name(name, ast.Load())], [])
        block.insert(block.index(statement) + 1, ast.copy_location(ast.Expr(call), statement))
    return bool(tapped)


def _statements(block: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    """Those that are sure to run, once. Branches and loops are a subgraph's."""
    for statement in block:
        yield from _statements(statement.body) if isinstance(statement, ast.With) else [(block, statement)]


def _launched_by(statement: ast.stmt, kernels: dict[str, str]) -> str | None:
    match statement:
        case ast.Assign(_, ast.Subscript(ast.Name(results))):  # one of several
            return kernels.get(results)
        case ast.Expr(ast.Call(callee)) | ast.Assign(_, ast.Call(callee)):
            name = ast.unparse(callee)
            return None if name.startswith(_LAUNCH_NOTHING) else name.removesuffix(".run")
    return None

"""Evaluate a condition of the user's again. It may only read and compare, so that the program stays as it is."""

from __future__ import annotations

import ast
import builtins
import enum
import inspect
import operator
import os
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

_PLAIN = (type(None), int, float, str, enum.Enum, torch.dtype, torch.device, types.FunctionType, types.ModuleType)
# Not their subclasses: a defaultdict changes when it is read.
_CONTAINERS = (list, tuple, set, frozenset, dict, type(os.environ))
_PURE = (bool, int, float, str, len, os.getenv, os.environ.get, torch.cuda.is_available)
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Unreadable(Exception):
    """The expression would run the user's code, or uses a name that is gone."""


def places_read_by(condition: ast.expr) -> set[str]:
    """As an assignment to them would spell them."""
    places = {ast.unparse(node) for node in ast.walk(condition) if isinstance(node, ast.expr)}
    for node in ast.walk(condition):
        match node:
            case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(str() as name)]):
                places.add(f"{ast.unparse(owner)}.{name}")
            case ast.Name("getenv") | ast.Attribute(_, "getenv"):
                places.add("os.environ")
    return places


def is_true(node: ast.expr, values: Mapping[str, Any]) -> bool:
    return bool(_plain(node, values))


def evaluate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in values or hasattr(builtins, name):
            return values[name] if name in values else getattr(builtins, name)
        case ast.Attribute(owner, name):
            held = evaluate(owner, values)
            if not isinstance(inspect.getattr_static(type(held), name, None), property):
                return getattr(held, name)
        case ast.Subscript(container, key):
            return _plain(container, values)[evaluate(key, values)]
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            kind = {ast.Tuple: tuple, ast.List: list, ast.Set: set}[type(node)]
            return kind(_plain(item, values) for item in items)
        case ast.UnaryOp(ast.Not(), operand):
            return not is_true(operand, values)
        case ast.UnaryOp(ast.USub(), operand):
            return -_plain(operand, values)
        case ast.BoolOp(kind_of_test, [*firsts, last]):
            for operand in firsts:
                if bool(result := _plain(operand, values)) == isinstance(kind_of_test, ast.Or):
                    return result
            return evaluate(last, values)
        case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [right]):
            return (evaluate(left, values) is evaluate(right, values)) == isinstance(test, ast.Is)
        case ast.Compare(left, [ast.In() | ast.NotIn() as test], [right]):
            return (_plain(left, values) in _plain(right, values)) == isinstance(test, ast.In)
        case ast.Compare(left, [comparison], [right]):
            return _COMPARISONS[type(comparison)](_plain(left, values), _plain(right, values))
        case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(str() as name)]):
            if type(module := evaluate(owner, values)) is types.ModuleType:  # not torch.ops, which registrations change
                return hasattr(module, name)
        case ast.Call(callee, arguments, []) if _is_pure(function := evaluate(callee, values)):
            return function(*(_plain(argument, values) for argument in arguments))
    raise Unreadable


def _plain(node: ast.expr, values: Mapping[str, Any]) -> Any:
    value = evaluate(node, values)
    if not isinstance(value, _PLAIN) and type(value) not in _CONTAINERS:
        raise Unreadable
    return value


def _is_pure(function: Any) -> bool:
    if isinstance(function, types.BuiltinMethodType) and type(function.__self__) in (str, dict):
        return type(function.__self__) is str or function.__name__ == "get"
    return isinstance(function, type | types.FunctionType | types.MethodType | types.BuiltinFunctionType) and (
        function in _PURE
    )

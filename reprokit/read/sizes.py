"""Parse annotations such as "f32[2*s0, 64][64, 1]cuda:0", and the arithmetic in them."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from reprokit.read import syntax
from reprokit.read.limits import MAX_RANK
from reprokit.read.listing import BadLine, Size, Spec, Symbolic

_TENSOR = re.compile(r"(\w+)\[([^\]]*)\](?:\[([^\]]*)\])? ?([\w:]*)")
_SYMBOL = re.compile(r"\b(?!True\b|False\b)[A-Za-z_]\w*\b(?![(.])(?<!math)")
_LARGEST = 2**63


def _power(base: Any, exponent: Any) -> Any:
    return base**exponent if abs(exponent) <= 64 else math.inf


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power},
    ast.USub: operator.neg,
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne},
}
# By their names in sympy and torch, in lower case.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), math.ceil),
    **dict.fromkeys(("int", "integer", "trunc", "trunctoint"), int),
    **dict.fromkeys(("float", "tofloat"), float),
    **dict.fromkeys(("mod", "pythonmod"), operator.mod),
    **dict.fromkeys(("floordiv", "cleandiv"), operator.floordiv),
    **dict.fromkeys(("truediv", "inttruediv", "floattruediv", "rational"), operator.truediv),
    **dict.fromkeys(("pow", "powbynatural", "floatpow"), _power),
    **{"max": max, "min": min, "abs": abs, "eq": operator.eq, "ne": operator.ne, "roundtoint": round},
    **{"add": lambda *terms: sum(terms), "mul": lambda *factors: math.prod(factors)},
    **{"ceildiv": lambda a, b: -(-a // b), "modularindexing": lambda a, b, c: a // b % c},
}


def described(annotation: str) -> Spec | Symbolic | None:
    """Parse an annotation. Return None for one that gives no shape, such as torch.Tensor."""
    annotation = annotation.strip()
    if annotation.startswith("Sym(") and annotation.endswith(")"):
        size = size_of(syntax.expression(annotation[4:-1]))
        return Symbolic(size) if isinstance(size, str) else Symbolic(None, size)
    found = _TENSOR.fullmatch(annotation)
    dtype = found and syntax.DTYPES.get(found[1], found[1])
    if not found or dtype not in syntax.DTYPES.values():
        return None
    shape, stride = (None if part is None else sizes_of(syntax.expression(f"[{part}]")) for part in found.group(2, 3))
    return Spec(str(dtype), shape or (), stride, syntax.device_of(found[4]).name if found[4] else None)


def sizes_of(node: ast.expr) -> tuple[Size, ...]:
    if isinstance(node, ast.Call) and syntax.dotted(node.func) == "torch.Size" and len(node.args) == 1:
        node = node.args[0]
    if not isinstance(node, ast.Tuple | ast.List) or len(node.elts) > MAX_RANK:
        raise BadLine(f"{syntax.shown(node)} is not a list of at most {MAX_RANK} sizes")
    return tuple(map(size_of, node.elts))


def size_of(node: ast.expr) -> Size:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return int(syntax.literal(node))
    return ast.unparse(node)


def symbols_in(*sizes: Size | None) -> list[str]:
    return list(dict.fromkeys(name for size in sizes if isinstance(size, str) for name in _SYMBOL.findall(size)))


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    try:
        return size if isinstance(size, int) else _value(_tree(size), values)
    except (ArithmeticError, TypeError, ValueError, RecursionError):
        raise BadLine(f"the size `{str(size)[:60]}` cannot be computed") from None


@lru_cache(maxsize=4096)
def _tree(text: str) -> ast.expr:
    return syntax.expression(text)


def _value(node: ast.expr, values: Mapping[str, Any]) -> Any:
    function: Callable[..., Any] | None
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) if name in values:
            return values[name]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            function, operands = _OPERATORS.get(type(op)), [left, right]
        case ast.UnaryOp(op, operand):
            function, operands = _OPERATORS.get(type(op)), [operand]
        case ast.Call(callee, operands, []):
            function = _FUNCTIONS.get(syntax.dotted(callee).rpartition(".")[2].lower())
        case _:
            function = None
    if function is None:
        raise ValueError(node)
    result = function(*(_value(operand, values) for operand in operands))
    if not abs(result) < _LARGEST:
        raise OverflowError
    return result

"""Parse statements into syntax trees, and the constants in them into plain data."""

from __future__ import annotations

import ast
import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from reprokit.model.graph import Build, Code, Device
from reprokit.model.quiet import parse_quietly
from reprokit.read.limits import MAX_NESTING, MAX_STATEMENT_CHARS
from reprokit.read.listing import BadLine
from reprokit.render.text import one_line

DTYPES = {
    **{f"{short}{bits}": f"{name}{bits}" for short, name in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)},
    **{f"f8{kind}": f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    **{"bf16": "bfloat16", "b8": "bool"},
}
_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_ALIASES |= {"short": "int16", "cfloat": "complex64", "cdouble": "complex128", "chalf": "complex32"}
_OTHER_CONSTANTS = re.compile(
    r"torch\.(strided|contiguous_format|preserve_format|channels_last(_3d)?|qu?int(8|32)|per_(tensor|channel)_\w+"
    r"|sparse_(coo|csr|csc|bsr|bsc)|jagged|nn\.attention\.SDPBackend\.[A-Z_]+)"
)
_NAMED = {"inf": math.inf, "nan": math.nan, "Ellipsis": Code("..."), "infj": complex(0, math.inf)}
_NAMED |= {f"{owner}.{name}": getattr(math, name) for owner in ("math", "torch") for name in ("inf", "nan", "pi", "e")}

NOT_CONSTANT: Any = object()


@contextlib.contextmanager
def on_line(number: int) -> Iterator[None]:
    try:
        yield
    except BadLine as error:
        raise BadLine(error.cause, error.line or number) from None
    except RecursionError:
        raise BadLine(f"it nests deeper than the limit of {MAX_NESTING}", number) from None


def parse(text: str) -> list[ast.stmt]:
    if len(text) > MAX_STATEMENT_CHARS:
        raise BadLine(f"the statement is longer than the limit of {MAX_STATEMENT_CHARS:,} characters")
    try:
        return (parse_quietly(text) if "\\" in text else ast.parse(text)).body
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        reason = getattr(error, "msg", None) or "it nests too deeply"
        raise BadLine(f"`{one_line(text[:200], 60)}` is not a whole statement ({reason})") from None


def expression(text: str) -> ast.expr:
    match parse(text.strip()):
        case [ast.Expr(value)]:
            return value
    raise BadLine(f"`{one_line(text[:200], 60)}` is not an expression")


def dotted(node: ast.AST) -> str:
    """Return `a.b.c` for a dotted name, or "" for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def shown(node: ast.AST) -> str:
    return f"`{one_line(ast.unparse(node)[:200], 60)}`"


def dtype_of(value: Any) -> str:
    name = value.text.removeprefix("torch.") if isinstance(value, Code) else None
    if name not in DTYPES.values():
        raise BadLine(f"{getattr(value, 'text', value)!r} is not a dtype that reprokit can make inputs of")
    return str(name)


def device_of(kind: Any, index: Any = None) -> Device:
    name = getattr(kind, "name", f"cuda:{kind}" if type(kind) is int else kind)
    name = f"{name}:{index}" if index is not None else name
    if not (isinstance(name, str) and re.fullmatch(r"[a-z]+(:\d{1,3})?", name)):
        raise BadLine(f"{name!r} is not a device")
    return Device("cpu" if name.startswith("cpu:") else name.removesuffix(":0"))


def constant(node: ast.expr, inner: Callable[[ast.expr], Any]) -> Any:
    """Return the value of a literal or a container, or NOT_CONSTANT. `inner` gives the values of its parts."""
    match node:
        case ast.Constant(int() as number) if number.bit_length() > 128:
            raise BadLine("it holds a number that no tensor can")
        case ast.Constant(value) if not isinstance(value, bytes):
            return Code("...") if value is ... else value
        case ast.Tuple(items):
            return tuple(map(inner, items))
        case ast.List(items):
            return list(map(inner, items))
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            if all(type(name := key.value) in (str, int) or name is None for key in keys):  # type: ignore[union-attr]
                return {key.value: inner(value) for key, value in zip(keys, values, strict=True)}  # type: ignore[union-attr]
        case ast.Slice(lower, upper, step):
            return slice(*(part and inner(part) for part in (lower, upper, step)))
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name("inf" | "nan") as operand):
            return -number if isinstance(number := constant(operand, inner), int | float | complex) else NOT_CONSTANT
        case ast.BinOp(
            ast.Constant() | ast.UnaryOp() as left, ast.Add() | ast.Sub() as op, ast.Constant(complex() as j)
        ):
            if isinstance(real := constant(left, inner), int | float) and abs(real) < 1e300:
                return complex(real, j.imag if isinstance(op, ast.Add) else -j.imag)
        case ast.Name() | ast.Attribute():
            return _named(dotted(node))
        case ast.Call(function):
            return _made(dotted(function), node, inner)
    return NOT_CONSTANT


def literal(node: ast.expr, words: bool = False, depth: int = 0) -> Any:
    """Evaluate an expression without variables. With `words`, a bare name is a string, as in a module's repr."""
    if depth > MAX_NESTING:
        raise RecursionError
    value = constant(node, lambda part: literal(part, words, depth + 1))
    if value is NOT_CONSTANT and not (words and isinstance(node, ast.Name)):
        raise BadLine(f"{shown(node)} is not a constant")
    return dotted(node) if value is NOT_CONSTANT else value


def arguments(call: ast.Call, value: Callable[[ast.expr], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if any(keyword.arg is None for keyword in call.keywords):
        raise BadLine(f"{shown(call)} unpacks its arguments")
    return tuple(map(value, call.args)), {str(keyword.arg): value(keyword.value) for keyword in call.keywords}


def _named(path: str) -> Any:
    if path in _NAMED:
        return _NAMED[path]
    owner, _, name = path.partition(".")
    if owner == "torch" and (name := _ALIASES.get(name, name)) in DTYPES.values():
        return Code(f"torch.{name}")
    return Code(path) if _OTHER_CONSTANTS.fullmatch(path) else NOT_CONSTANT


def _made(callee: str, call: ast.Call, inner: Callable[[ast.expr], Any]) -> Any:
    if callee not in ("device", "torch.device", "slice", "torch.Size", "float", "complex"):
        return NOT_CONSTANT
    if callee in ("float", "complex") and not all(isinstance(arg, ast.Constant | ast.UnaryOp) for arg in call.args):
        return NOT_CONSTANT
    args, kwargs = arguments(call, inner)
    try:
        if callee.endswith("device"):
            return device_of(*args, **{{"type": "kind"}.get(key, key): value for key, value in kwargs.items()})
        if callee == "torch.Size":
            return Build(callee, args)
        return {"slice": slice, "float": float, "complex": complex}[callee](*args, **kwargs)
    except (TypeError, ValueError, OverflowError):
        raise BadLine(f"{shown(call)} has the wrong arguments") from None

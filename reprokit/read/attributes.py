"""Parse a printed module's layers, buffers and parameters from its `__init__` or its repr."""

from __future__ import annotations

import ast
import contextlib
import re
from dataclasses import replace
from typing import Any

from reprokit.model.graph import Code, Device, leaves
from reprokit.model.tensors import Filled, Literal
from reprokit.read import syntax
from reprokit.read.limits import MAX_NODES
from reprokit.read.listing import BadLine, Layer, Missing, Spec
from reprokit.read.scan import Block
from reprokit.read.sizes import sizes_of

_STATEMENT = re.compile(
    r"""self\.(\w+) = |(?:setattr\(self, |self\.register_(?:buffer|parameter)\()['"]([\w.]+)['"], """
)
_ENTRY = re.compile(r"\((\w+)(?:-(\d+))?\): (?:\d+ x )?([\w<>.]+)\(|[()]")
_SUBGRAPH = re.compile(r"<lambda>|GraphModule|\w*graph\w*|_?[a-z]\w*")
_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_PLACEHOLDERS = ("torch.randn", "torch.rand", "torch.randint", "torch.empty", "torch.zeros", "torch.ones")


def attributes_of(block: Block) -> dict[str, Spec | Layer | Missing]:
    """Return the module's attributes by dotted path.

    What cannot be read is left out, since it matters only if the graph uses it.
    """
    found: dict[str, Spec | Layer | Missing] = dict(layers_in(block.module_repr))
    for number, text in block.attributes:
        if not (statement := _STATEMENT.match(text)):
            continue
        name, value = statement[1] or statement[2], text[statement.end() :]
        if value.startswith("torch.load("):  # a pickled module, with its repr in a comment
            found |= layers_in(f"({name}): {value.partition(' # ')[2]}")
        elif _SUBGRAPH.fullmatch(value.partition("(")[0]) and not value.startswith("tensor("):
            found[name] = Missing("subgraph", number)
        elif "\n(" in value:
            found |= layers_in(f"({name}): {value}")
        else:
            with contextlib.suppress(BadLine, RecursionError):
                node = syntax.expression(value if statement[1] else f"({value}")
                found[name] = value_of(node)
    return found


def layers_in(text: str) -> dict[str, Layer]:
    """Return the leaf modules in a module's repr, whether or not it still has its line breaks."""
    layers: dict[str, Layer] = {}
    opened: list[tuple[list[str], int] | None] = []  # the paths of each open entry, and where its constructor starts
    parents = [[""]]
    for token in _ENTRY.finditer(text):
        if token[0] == "(":
            opened.append(None)
        elif token[0] != ")":
            repeated = token[2] and token[1].isdigit() and len(token[1] + token[2]) < 10
            names = list(map(str, range(int(token[1]), int(token[2]) + 1)))[:4096] if repeated else [token[1]]
            if len(layers) + len(names) * len(parents[-1]) > MAX_NODES:
                break
            paths = [parent + name for parent in parents[-1] for name in names]
            opened.append((paths, token.start(3)))
            parents.append([f"{path}." for path in paths])
        elif opened and (entry := opened.pop()):
            parents.pop()
            constructor = text[entry[1] : token.end()] if token.end() - entry[1] < 1000 else ""
            with contextlib.suppress(BadLine, RecursionError):
                if isinstance(layer := value_of(syntax.expression(constructor)), Layer):
                    layers |= dict.fromkeys(entry[0], layer)
    return layers


def value_of(node: ast.expr) -> Spec | Layer:
    if not isinstance(node, ast.Call):
        raise BadLine(f"{syntax.shown(node)} is neither a tensor nor a layer")
    callee = syntax.dotted(node.func)
    if not callee and isinstance(node.func, ast.Attribute):
        return _changed(value_of(node.func.value), node.func.attr, leaves(syntax.arguments(node, syntax.literal)))
    if callee.endswith("Parameter") and node.args and isinstance(tensor := value_of(node.args[0]), Spec):
        return replace(tensor, parameter=True, requires_grad="float" in tensor.dtype)
    if callee in ("tensor", "torch.tensor", *_PLACEHOLDERS):
        return _tensor(callee, node)
    if not re.fullmatch(r"(torch\.)?(nn\.)?[A-Z]\w*", callee):
        raise BadLine(f"{syntax.shown(node)} is neither a tensor nor a layer")
    return Layer(callee.rpartition(".")[2], *syntax.arguments(node, lambda arg: syntax.literal(arg, words=True)))


def _changed(value: Spec | Layer, method: str, args: list[Any]) -> Spec | Layer:
    if method in ("cuda", "cpu"):
        return replace(value, device=syntax.device_of(method, *args[:1]).name)
    if method == "to" and len(args) == 1 and isinstance(args[0], str | Device):
        return replace(value, device=syntax.device_of(args[0]).name)
    if method not in (*_CASTS, "to") or (method == "to" and len(args) != 1):
        raise BadLine(f".{method}() is not understood")
    dtype = _CASTS.get(method) or syntax.dtype_of(args[0])
    if isinstance(value, Spec):
        return replace(value, dtype=dtype)
    return replace(value, kwargs={**value.kwargs, "dtype": Code(f"torch.{dtype}")})


def _tensor(callee: str, call: ast.Call) -> Spec:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    dtype = syntax.dtype_of(syntax.literal(keywords["dtype"])) if "dtype" in keywords else None
    device = syntax.device_of(syntax.literal(keywords["device"])).name if "device" in keywords else None
    if callee in _PLACEHOLDERS:
        given = keywords.get("size") or next((arg for arg in call.args if isinstance(arg, ast.List | ast.Tuple)), None)
        data = {"torch.zeros": Filled(0), "torch.ones": Filled(1)}.get(callee)
        default = "int64" if callee == "torch.randint" else "float32"
        return Spec(dtype or default, sizes_of(given or ast.List(call.args)), device=device, data=data)
    nested = syntax.literal(call.args[0]) if call.args else None
    values, shape = leaves(nested), []
    while isinstance(nested, list):
        shape.append(len(nested))
        nested = nested[0] if nested else 0
    if not all(isinstance(value, int | float | complex) for value in values):
        raise BadLine("its values are abridged")
    kinds = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}
    widest = next((name for kind, name in reversed(kinds.items()) if any(type(v) is kind for v in values)), "float32")
    sizes = sizes_of(keywords["size"]) if "size" in keywords else tuple(shape)
    return Spec(dtype or widest, sizes, device=device, data=Literal(tuple(values)))

"""Render values and nodes as Python expressions."""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Callable
from typing import Any

from reprokit.model.graph import BINARY, IN_PLACE, LAUNCH, Build, Code, Device, Node

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "is_": "is", "is_not": "is not"}
_UNARY = {"neg": "-", "pos": "+", "invert": "~", "inv": "~", "not_": "not "}


def quote(text: str) -> str:
    return json.dumps(text) if text.isascii() and text.isprintable() else ascii(text)


def is_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


class Expressions:
    """A renderer of values and nodes.

    `other` renders what depends on the context: references, subgraphs and tensors.
    """

    def __init__(self, other: Callable[[Any], str] = repr) -> None:
        self._other = other

    def value(self, value: Any) -> str:
        if isinstance(value, float):
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        if value is None or isinstance(value, int):
            return repr(value)
        if isinstance(value, complex):
            return self.call("complex", (value.real, value.imag))
        if isinstance(value, str):
            return quote(value)
        if isinstance(value, tuple):
            return f"({self.arguments(value)}{',' if len(value) == 1 else ''})"
        if isinstance(value, list):
            return f"[{self.arguments(value)}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return self.call("slice", (value.start, value.stop, value.step))
        if isinstance(value, Build) and value.callee.startswith("."):
            return self.call(self._operand(value.args[0]) + value.callee, value.args[1:], value.kwargs)
        if isinstance(value, Build):
            return self.call(value.callee, value.args, value.kwargs)
        if isinstance(value, Code):
            return value.text
        if isinstance(value, Device):
            return self.call("torch.device", (value.name,))
        return self._other(value)

    def arguments(self, args: Any, kwargs: dict[str, Any] | None = None) -> str:
        parts = [self.value(arg) for arg in args]
        if all(map(is_name, kwargs or {})):
            parts += [f"{key}={self._keyword(key, value)}" for key, value in (kwargs or {}).items()]
        else:
            parts.append(f"**{self.value(kwargs)}")
        return ", ".join(parts)

    def call(self, callee: str, args: Any, kwargs: dict[str, Any] | None = None) -> str:
        return f"{callee}({self.arguments(args, kwargs)})"

    def node(self, node: Node) -> str:
        """Render the node's call: an expression, or a statement for item assignment and `+=`."""
        args, op = node.args, node.op
        if node.target.startswith("."):
            return self.call(self._operand(args[0]) + node.target, args[1:], node.kwargs)
        if node.target.endswith(f".{LAUNCH}"):
            return self.call(f"{node.target.rpartition('.')[0]}[{self._subscript(args[0])}]", (), node.kwargs)
        if node.target == "getattr" and len(args) == 2 and is_name(args[1]):
            return f"{self._operand(args[0])}.{args[1]}"
        if node.target in IN_PLACE:
            return f"{self.value(args[0])} {IN_PLACE[node.target]} {self.value(args[1])}"
        if node.target.startswith("operator."):
            if op in BINARY or op in _COMPARISONS:
                return f"{self._operand(args[0])} {BINARY.get(op) or _COMPARISONS[op]} {self.value(args[1])}"
            if op in _UNARY:
                return _UNARY[op] + self._operand(args[0])
            if op in ("getitem", "setitem"):
                item = f"{self._operand(args[0])}[{self._subscript(args[1])}]"
                return item if op == "getitem" else f"{item} = {self.value(args[2])}"
        return self.call(node.target, args, node.kwargs)

    def _keyword(self, key: str, value: Any) -> str:
        return quote(value.name) if key == "device" and isinstance(value, Device) else self.value(value)

    def _operand(self, value: Any) -> str:
        text = self.value(value)
        return f"({text})" if text.startswith("-") else text

    def _subscript(self, index: Any) -> str:
        if isinstance(index, tuple) and index:
            items = (self.value(item) if isinstance(item, tuple) else self._subscript(item) for item in index)
            return ", ".join(items) + ("," if len(index) == 1 else "")
        if isinstance(index, slice):
            start, stop, step = ("" if x is None else self.value(x) for x in (index.start, index.stop, index.step))
            return f"{start}:{stop}" + (f":{step}" if step else "")
        return self.value(index)

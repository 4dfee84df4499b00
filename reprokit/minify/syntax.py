"""Smaller versions of a piece of Python source."""

from __future__ import annotations

import ast
import builtins
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import libcst as cst

Variant = tuple[str, Callable[[], str]]  # what is changed, and the way to the text after it

_COMPOUND = (cst.If, cst.For, cst.While, cst.With, cst.Try)
_LISTS: dict[type, tuple[str, ...]] = {
    cst.Call: ("args",),
    cst.ClassDef: ("bases", "keywords", "decorators"),
    cst.FunctionDef: ("decorators",),
    cst.With: ("items",),
    cst.Global: ("names",),
    cst.Try: ("handlers",),
    **dict.fromkeys((cst.List, cst.Tuple, cst.Dict, cst.Set), ("elements",)),
}
_CONSTANTS = (cst.BaseNumber, cst.BaseString)
_SMALL_VALUES = ("1", "torch.ones(2)")


class Code:
    """Parsed source. Each method yields variants of one sort, and none is built before it is asked for."""

    def __init__(self, text: str) -> None:
        self.text, self.tree = text, cst.parse_module(text)

    @cached_property
    def _nodes(self) -> list[tuple[Any, Any]]:
        """Each node with its parent, outermost first."""
        found: list[tuple[Any, Any]] = [(self.tree, None)]
        for node, _ in found:
            found += [(child, node) for child in node.children if not _is_layout(child)]
        return found

    def _all(self, *kinds: type) -> Iterator[Any]:
        return (node for node, _ in self._nodes if isinstance(node, kinds))

    def text_of(self, *nodes: Any) -> str:
        return "".join(map(self.tree.code_for_node, nodes)).strip()

    def replaced(self, changes: dict[Any, Any]) -> str:
        """Return the text with each of these nodes replaced, by a node or by the result of a function of it."""

        class Replace(cst.CSTTransformer):
            def on_leave(self, original: Any, updated: Any) -> Any:
                change = changes.get(original, updated)
                return change(updated) if callable(change) else change

        return ast.unparse(ast.parse(self.tree.visit(Replace()).code)) or "pass"

    def validated(self, make: Callable[[], str]) -> str | None:
        """Return a variant's text, unless it is no Python, cannot end, or has lost a definition that it uses."""
        try:
            ast.parse(text := make())
        except (SyntaxError, cst.CSTValidationError, cst.ParserSyntaxError):
            return None
        if _endless_loops(text) > _endless_loops(self.text):
            return None
        return text if _unbound_names(text) <= self._unbound | {"torch"} else None

    @cached_property
    def _unbound(self) -> set[str]:
        return _unbound_names(self.text)

    def _setting(self, node: Any, **fields: Any) -> Callable[[], str]:
        return lambda: self.replaced({node: node.with_changes(**fields)})

    # Statements

    def blocks(self) -> Iterator[tuple[str, Any]]:
        """Yield each block with the first line of the statement that it belongs to."""
        for node, parent in self._nodes:
            if isinstance(node, cst.Module | cst.IndentedBlock):
                yield self.text_of(parent).partition("\n")[0] if parent else "", node

    def with_statements(self, block: Any, statements: Sequence[Any]) -> Callable[[], str]:
        return self._setting(block, body=statements)

    def without_unused(self) -> Iterator[Variant]:
        """Drop all definitions, methods and objects that nothing names, and the statements that only fill those."""
        uses = Counter(re.findall(r"\w+", self.text))
        owners = [self.tree, *(node.body for node in self._all(cst.ClassDef) if node is not self.tree.body[-1])]
        owned: dict[str, list[Any]] = {}
        for statement in (statement for owner in owners for statement in owner.body):
            if name := _name_set_by(self.text_of(statement)):
                owned.setdefault(name, []).append(statement)
        for declaration in self._all(cst.Global):
            uses.subtract(item.name.value for item in declaration.names)
        words = {name: Counter(re.findall(r"\w+", self.text_of(*statements))) for name, statements in owned.items()}
        dropped: list[str] = []
        while unused := [name for name in words if uses[name] <= words[name][name] and not _is_called_unnamed(name)]:
            dropped += unused
            for name in unused:
                uses.subtract(words.pop(name))
        if dropped:
            gone = {statement: cst.RemoveFromParent() for name in dropped for statement in owned[name]}
            yield f"unused {' '.join(dropped)}", partial(self.replaced, gone)

    def early_returns(self) -> Iterator[Variant]:
        for block in [self.tree, *(function.body for function in self._all(cst.FunctionDef))]:
            for index, line in enumerate(block.body[:-1]):
                if isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], cst.Assign | cst.Expr):
                    shorter = [*block.body[:index], cst.SimpleStatementLine([cst.Return(line.body[0].value)])]
                    yield f"return {self.text_of(line)}", self.with_statements(block, shorter)

    def without_branches(self) -> Iterator[Variant]:
        """Put one of a compound statement's own blocks in its place."""
        for node, parent in self._nodes:
            if isinstance(node, _COMPOUND) and isinstance(parent, cst.Module | cst.IndentedBlock):
                other = getattr(node, "orelse", None)
                parts = [
                    node.body.body,
                    *([[other]] if isinstance(other, cst.If) else [other.body.body] if other else []),
                ]
                for number, statements in enumerate(parts):
                    change = {node: cst.FlattenSentinel(statements)}
                    yield f"block {number} of {self.text_of(node)}", partial(self.replaced, change)

    # Expressions

    def _values(self) -> Iterator[tuple[Any, Any]]:
        """Yield the expressions that give a value, and are neither called nor assigned to."""
        for node, parent in self._nodes:
            is_target = isinstance(parent, cst.AssignTarget | cst.Decorator) or node is getattr(parent, "target", None)
            if isinstance(node, cst.BaseExpression) and not (is_target or node is getattr(parent, "func", None)):
                yield node, parent

    def simpler_expressions(self) -> Iterator[Variant]:
        """Put an operand in place of the call or operator around it."""
        for node, _ in self._values():
            for part in _operands(node):
                if not (isinstance(part, _CONSTANTS) or re.fullmatch(r"(torch|self)[\w.]*", self.text_of(part))):
                    change = f"{self.text_of(node)} to {self.text_of(part)}"
                    yield change, partial(self.replaced, {node: _enclosed(part)})

    def small_values(self) -> Iterator[Variant]:
        for node, parent in self._values():
            if isinstance(parent, cst.Assign | cst.Arg) and isinstance(node, cst.Call | cst.BinaryOperation):
                for text in _SMALL_VALUES:
                    yield f"{self.text_of(node)} to {text}", partial(self.replaced, {node: cst.parse_expression(text)})

    def shorter_lists(self) -> Iterator[Variant]:
        """Drop arguments, elements, bases, decorators and the like: each half of them, and then each one."""
        for node in self._all(*_LISTS):
            for field in _LISTS[type(node)]:
                items = getattr(node, field)
                halves = [range(len(items) // 2), range(len(items) // 2, len(items))] if len(items) > 3 else []
                for gone in (*halves, *([at] for at in reversed(range(len(items))))):
                    kept = [_without_comma(item) for at, item in enumerate(items) if at not in gone]
                    change = f"{self.text_of(*(items[at] for at in gone))} of {self.text_of(node)[:40]}"
                    if kept or not isinstance(node, cst.With | cst.Global | cst.Try | cst.Set):
                        yield change, self._setting(node, **{field: kept})

    def without_targets(self) -> Iterator[Variant]:
        uses = Counter(re.findall(r"\w+", self.text))
        for node in self._all(cst.Assign):
            if isinstance(node.value, cst.Call) and uses[name := self.text_of(node.targets[0].target)] == 1:
                yield f"target {name}", partial(self.replaced, {node: cst.Expr(node.value)})

    # Functions and variables

    def without_parameters(self) -> Iterator[Variant]:
        """Drop a parameter that its function does not use, and the argument for it in each call of that name."""
        for function in self._all(cst.FunctionDef):
            parameters, used = function.params.params, set(re.findall(r"\w+", self.text_of(function.body)))
            is_method = bool(parameters) and parameters[0].name.value in ("self", "cls", "ctx")
            for at, parameter in list(enumerate(parameters))[is_method:]:
                if (name := parameter.name.value) not in used:
                    kept = [_without_comma(other) for other in parameters if other is not parameter]
                    changes: dict[Any, Any] = {function.params: function.params.with_changes(params=kept)}
                    for call in self._calls_of(function.name.value):
                        changes[call] = partial(_without_argument, name=name, position=at - is_method)
                    yield f"parameter {name} of {function.name.value}", partial(self.replaced, changes)

    def _calls_of(self, name: str) -> list[Any]:
        """Return the calls of a function, also through a variable that holds its compiled form."""
        names = {name, *re.findall(rf"(\w+) = [\w.]+\({re.escape(name)}\)", self.text)}
        return [
            call for call in self._all(cst.Call) if re.split(r"[.(]", self.text_of(call.func))[-1].rstrip(")") in names
        ]

    def inlined_variables(self) -> Iterator[Variant]:
        """Put a variable's value where it is used: if that is once, or if the value is a name or a constant."""
        for node in self._all(cst.Assign):
            if not isinstance(target := node.targets[0].target, cst.Name):
                continue
            uses = [other for other in self._variables(target.value) if other is not target]
            is_short = isinstance(node.value, (cst.Name, *_CONSTANTS)) or re.fullmatch(
                r"torch[\w.]+", self.text_of(node.value)
            )
            if len(uses) == 1 or (uses and is_short):
                changes = {node: cst.RemoveFromParent(), **dict.fromkeys(uses, _enclosed(node.value))}
                yield f"inline {self.text_of(node)}", partial(self.replaced, changes)

    def _variables(self, name: str) -> list[Any]:
        return [
            node
            for node, parent in self._nodes
            if isinstance(node, cst.Name)
            and node.value == name
            and not isinstance(parent, cst.NameItem)
            and node not in (getattr(parent, "attr", None), getattr(parent, "keyword", None))
        ]

    def inlined_functions(self) -> Iterator[Variant]:
        """Put the expression that a function returns in the place of its only call."""
        for function in self._all(cst.FunctionDef):
            only, calls = function.body.body[0], self._calls_of(function.name.value)
            returned = only.body[0] if isinstance(only, cst.SimpleStatementLine) else None
            if not (isinstance(returned, cst.Return) and returned.value and len(calls) == 1):
                continue
            (call,), names = calls, [parameter.name.value for parameter in function.params.params]
            given = [call.func.value] if isinstance(call.func, cst.Attribute) else []
            given += [argument.value for argument in call.args if not (argument.keyword or argument.star)]
            if len(given) == len(names):
                yield (
                    f"inline {function.name.value}",
                    partial(self._inlined, function, call, returned.value, dict(zip(names, given, strict=True))),
                )

    def _inlined(self, function: Any, call: Any, value: Any, given: dict[str, Any]) -> str:
        inner = Code(f"({self.text_of(value)})")
        text = inner.replaced({use: _enclosed(new) for name, new in given.items() for use in inner._variables(name)})
        return self.replaced({function: cst.RemoveFromParent(), call: _enclosed(cst.parse_expression(text))})


@lru_cache(16)
def parsed(text: str) -> Code:
    return Code(text)


def _unbound_names(text: str) -> set[str]:
    """Return the names that are read, and bound nowhere in the text."""
    read, bound = set[str](), set(vars(builtins))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        else:
            bound.update(str(getattr(node, field, "")).partition(".")[0] for field in ("name", "asname"))
            bound.update([node.arg] if isinstance(node, ast.arg) else [])
    return read - bound


def _endless_loops(text: str) -> int:
    leaving = (ast.Break, ast.Return, ast.Raise, ast.Yield, ast.YieldFrom)
    loops = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.While))
    return sum(
        isinstance(loop.test, ast.Constant) and not any(isinstance(node, leaving) for node in ast.walk(loop))
        for loop in loops
    )


def _is_layout(node: Any) -> bool:
    return type(node).__module__.endswith((".whitespace", ".op"))


def _name_set_by(statement: str) -> str | None:
    found = re.match(
        r"(?:@.*\n\s*)*(?:def|class) (\w+)|(\w+)(?:[.\[]\S*)? = |(\w+)\.register_\w+\(|setattr\((\w+),", statement
    )
    name = found and next(filter(None, found.groups()))
    return None if re.search(r"register_\w*hook", statement.partition("\n")[0]) else name


def _is_called_unnamed(name: str) -> bool:
    return name.startswith("__") or name in ("forward", "backward", "setup_context", "jvp", "vmap", "result")


def _operands(node: Any) -> list[Any]:
    if isinstance(node, cst.Call):
        return [*([node.func.value] if isinstance(node.func, cst.Attribute) else []), *(arg.value for arg in node.args)]
    if isinstance(node, cst.Tuple | cst.List):
        return [element.value for element in node.elements]
    if isinstance(node, cst.Comparison):
        return [node.left]
    if isinstance(node, cst.BinaryOperation | cst.BooleanOperation):
        return [node.left, node.right]
    if isinstance(node, cst.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, cst.UnaryOperation):
        return [node.expression]
    return [node.value] if isinstance(node, cst.Subscript) else []


def _enclosed(node: Any) -> Any:
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _without_comma(item: Any) -> Any:
    return item.with_changes(comma=cst.MaybeSentinel.DEFAULT) if hasattr(item, "comma") else item


def _without_argument(call: Any, name: str, position: int) -> Any:
    def is_it(at: int, argument: Any) -> bool:
        return bool(argument.keyword.value == name if argument.keyword else at == position)

    return call.with_changes(args=[_without_comma(arg) for at, arg in enumerate(call.args) if not is_it(at, arg)])

"""Passes over Python source: the body of a source-level case, and the functions that it carries."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from reprokit.core.case import Case, Source, Statement
from reprokit.core.graph import Build
from reprokit.minify.edit import Context, Edit, ready
from reprokit.minify.passes.settings import used_by_compiler, used_by_program

Variant = tuple[str, str]  # what was changed, and the text after it


def reduce_statements(case: Case, context: Context) -> Iterator[Edit]:
    if not isinstance(case.program, Source):
        return
    source = case.program
    for variants in (_early_returns, _without_statements, _simpler_expressions):
        for change, body in variants(source.body):
            yield Edit(("body", change), partial(_with_body, case, body))
        if variants is _without_statements:
            yield from _recorded_prefixes(case, source, context)


def reduce_definitions(case: Case, context: Context) -> Iterator[Edit]:
    """Reduce the model's own functions and classes. A backend or a custom op stays as its author wrote it."""
    if not isinstance(case.program, Source):
        return
    editable = set(used_by_program(case)) - set(used_by_compiler(case))
    for index, statement in enumerate(case.setup):
        if statement in editable and statement.text.startswith(("def ", "class ")):
            for change, text in (
                *_without_statements(statement.text, nested_only=True),
                *_simpler_expressions(statement.text),
            ):
                setup = (*case.setup[:index], Statement(text, statement.role), *case.setup[index + 1 :])
                yield Edit(("definition", statement.text.partition("(")[0], change), ready(replace(case, setup=setup)))


def drop_attributes(case: Case, context: Context) -> Iterator[Edit]:
    """Leave out the parts of rebuilt objects that no code names."""
    if not isinstance(case.program, Source):
        return
    words = set(re.findall(r"\w+", "\n".join([case.program.body, *(statement.text for statement in case.setup)])))

    def trimmed(value: Any) -> Any:
        if isinstance(value, Build) and value.callee == "rebuild":
            named = {
                key: item
                for key, item in value.kwargs.items()
                if key in words or key.isdigit() or (key, item) == ("training", False)
            }
            own_class = "." not in value.args[0].text
            return replace(
                value, kwargs={key: trimmed(item) for key, item in (named if own_class else value.kwargs).items()}
            )
        return value

    yield Edit("attributes", ready(case.with_calls([tuple(map(trimmed, call)) for call in case.calls])))


def _with_body(case: Case, body: str, added: list[dict[str, Any]] | None = None) -> Case:
    assert isinstance(case.program, Source)
    read = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    values = [
        {
            name: value
            for name, value in {**dict(zip(case.program.inputs, call, strict=True)), **extra}.items()
            if name in read
        }
        for call, extra in zip(case.calls, added or [{}] * len(case.calls), strict=True)
    ]
    smaller = replace(case, program=replace(case.program, inputs=tuple(values[0]), body=body))
    return smaller.with_calls([tuple(call.values()) for call in values])


def _recorded_prefixes(case: Case, source: Source, context: Context) -> Iterator[Edit]:
    """Drop the first statements, and pass the variables that they set as recorded inputs."""
    statements = ast.parse(source.body).body

    def from_statement(index: int) -> Case | None:
        rest = ast.Module(statements[index:], [])
        wanted = _names(ast.Module(statements[:index], []), ast.Store) | set(source.inputs)
        line = statements[index].lineno - 1
        recorded = context.probes.record(
            case, dict.fromkeys(sorted((wanted & _names(rest, ast.Load)) - kept(index)), line)
        )
        return None if recorded is None else _with_body(case, ast.unparse(rest), recorded)

    def kept(index: int) -> set[str]:
        return set(source.inputs) - _names(ast.Module(statements[:index], []), ast.Store)

    for index in reversed(range(1, len(statements))):
        yield Edit(("start", ast.unparse(statements[index])), partial(from_statement, index))


def _names(tree: ast.AST, use: type) -> set[str]:
    augmented = {node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    return {
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and (isinstance(node.ctx, use) or node in augmented)
    }


def _early_returns(text: str) -> Iterator[Variant]:
    statements = ast.parse(text).body
    for index, statement in enumerate(statements[:-1]):
        if isinstance(statement, ast.Assign):
            shorter = ast.Module([*statements[:index], ast.Return(statement.value)], [])
            yield f"return {ast.unparse(statement)}", ast.unparse(shorter)


def _edited(tree: ast.Module, position: int, change: Callable[[Any], None]) -> str:
    edited = copy.deepcopy(tree)
    change(list(ast.walk(edited))[position])
    return ast.unparse(edited)


def _without_statements(text: str, nested_only: bool = False) -> Iterator[Variant]:
    """Drop a statement, or put a compound statement's own block in its place."""
    tree = ast.parse(text)
    for position, owner in list(enumerate(ast.walk(tree)))[nested_only:]:
        for field in ("body", "orelse"):
            block = getattr(owner, field, None)
            for index, statement in reversed(list(enumerate(block if isinstance(block, list) else ()))):
                inner = [] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ["body", "orelse"]
                for kept in ["", *(name for name in inner if getattr(statement, name, None))]:

                    def splice(node: Any, field: str = field, index: int = index, kept: str = kept) -> None:
                        statements = getattr(node, field)
                        statements[index : index + 1] = getattr(statements[index], kept, [])
                        if not statements and field == "body":
                            statements.append(ast.Pass())

                    yield f"drop {kept} {ast.unparse(statement)}", _edited(tree, position, splice)


def _simpler_expressions(text: str) -> Iterator[Variant]:
    """Put an operand in place of the call or operator around it."""
    tree = ast.parse(text)
    for position, owner in enumerate(ast.walk(tree)):
        value = getattr(owner, "value", None)
        if isinstance(owner, ast.stmt) and isinstance(value, ast.expr):
            for part in _operands(value):
                change = f"{ast.unparse(value)} to {ast.unparse(part)}"
                yield change, _edited(tree, position, lambda node, part=part: setattr(node, "value", part))  # type: ignore[misc]


def _operands(value: ast.expr) -> list[ast.expr]:
    parts: list[ast.expr] = []
    if isinstance(value, ast.Call):
        parts = [*([value.func.value] if isinstance(value.func, ast.Attribute) else []), *value.args]
    elif isinstance(value, ast.BinOp | ast.UnaryOp | ast.Tuple | ast.List | ast.IfExp | ast.Subscript):
        parts = [child for child in ast.iter_child_nodes(value) if isinstance(child, ast.expr)]
    return [
        part
        for part in parts
        if not isinstance(part, ast.Constant | ast.Starred | ast.Slice) and ast.unparse(part) != "torch"
    ]

"""Passes over Python source: the body of a source-level case, and the functions that it carries."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from reprokit.minify.chunks import chunks
from reprokit.minify.edit import Context, Edit, ready
from reprokit.minify.passes.settings import used_by_compiler, used_by_program
from reprokit.model.case import Case, Source, Statement
from reprokit.model.graph import Build

if TYPE_CHECKING:
    from reprokit.minify.syntax import Code

Rebuild = Callable[[str], Case]  # makes the case that has this text in the place of the old one


def drop_statements(case: Case, context: Context) -> Iterator[Edit]:
    if not isinstance(case.program, Source):
        return
    code, rebuild = _parsed(case.program.body), partial(_with_body, case)
    yield from _edits("body", code, rebuild, code.without_unused)
    if not case.is_scenario:
        yield from _edits("body", code, rebuild, code.early_returns)
    yield from _without_statements("body", code, rebuild, context)
    if not case.is_scenario:
        yield from _recorded_prefixes(case, case.program, context)
    yield from _edits("body", code, rebuild, code.without_branches, code.early_returns)


def simplify_expressions(case: Case, context: Context) -> Iterator[Edit]:
    if isinstance(case.program, Source):
        yield from _finer_edits("body", _parsed(case.program.body), partial(_with_body, case))


def reduce_definitions(case: Case, context: Context) -> Iterator[Edit]:
    """Reduce the model's own functions and classes. A backend or a custom op stays as its author wrote it."""
    if not isinstance(case.program, Source):
        return

    def rebuild(index: int, text: str) -> Case:
        return replace(case, setup=(*case.setup[:index], Statement(text, "definition"), *case.setup[index + 1 :]))

    editable = set(used_by_program(case)) - set(used_by_compiler(case))
    for index, statement in enumerate(case.setup):
        if statement in editable and statement.text.startswith(("def ", "class ")):
            name, code, rebuilt = statement.text.partition("(")[0], _parsed(statement.text), partial(rebuild, index)
            yield from _without_statements(name, code, rebuilt, context, nested_only=True)
            yield from _edits(name, code, rebuilt, code.without_branches)
            yield from _finer_edits(name, code, rebuilt)


def _parsed(text: str) -> Code:
    from reprokit.minify.syntax import parsed  # libcst takes long to import, and a graph has no use for it

    return parsed(text)


def _edits(place: str, code: Code, rebuild: Rebuild, *sorts: Callable[[], Iterator[Any]]) -> Iterator[Edit]:
    for change, make in (variant for sort in sorts for variant in sort()):
        yield Edit((place, change), partial(_if_valid, code, make, rebuild))


def _finer_edits(place: str, code: Code, rebuild: Rebuild) -> Iterator[Edit]:
    removing = (code.without_targets, code.without_parameters, code.simpler_expressions, code.shorter_lists)
    return _edits(place, code, rebuild, *removing, code.inlined_variables, code.inlined_functions, code.small_values)


def _without_statements(
    place: str, code: Code, rebuild: Rebuild, context: Context, nested_only: bool = False
) -> Iterator[Edit]:
    for heading, block in list(code.blocks())[nested_only:]:
        backwards = block.body[::-1]  # uses before definitions
        for chunk in chunks(f"{place} {heading}", len(backwards), context.accepted, len(backwards)):
            make = code.with_statements(block, chunk.removed_from(backwards)[::-1])
            key = place, heading, code.text_of(*chunk.of(backwards))
            yield Edit(key, partial(_if_valid, code, make, rebuild), chunk=chunk)


def _if_valid(code: Code, make: Callable[[], str], rebuild: Rebuild) -> Case | None:
    text = code.validated(make)
    return None if text is None else rebuild(text)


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

"""Take the values of the environment and of the command line out of a case, unless its failure needs them.

However such a value got there, as a variable, an attribute or a part of a URL, it is a constant of the case.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reprokit.minify.edit import Context, Edit, ready
from reprokit.model.case import Case, Source
from reprokit.model.classification import Classification
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Code, map_leaves
from reprokit.model.outcome import EAGER, Divergence, Outcome, gist, same_failure
from reprokit.pool.client import Client
from reprokit.protocol.redaction import Redactor, is_public

_BLANK = "..."
_PROOFS = 2  # a failure that shows only sometimes must not make a value look needed
_SETS_A_VARIABLE = re.compile(r"os\.environ\[['\"](.*?)['\"]\] = (.*)")


def private_values(case: Case) -> dict[str, str]:
    """Return those that the case holds, each with its origin."""
    redactor, found = Redactor(), {}
    named = (_SETS_A_VARIABLE.fullmatch(statement.text) for statement in case.setup)
    for variable in filter(None, named):
        with suppress(ValueError, SyntaxError):  # the user's own statement may compute it
            if (value := ast.literal_eval(variable[2])) in redactor.origins:
                found[value] = f"${variable[1]}"

    def look(text: str) -> str:
        for whole in (text, text.partition("=")[2]):
            # A word such as "cpu" is the value of some variable by chance.
            if (origin := redactor.origins.get(whole)) and not (origin.startswith("$") and is_public(whole)):
                found.setdefault(whole, origin)
        for start, stop, origin in redactor.spans(text):
            if not any(text[start:stop] in known and known in text for known in found):
                found[text[start:stop]] = origin
        return text

    _map_strings(case, look)
    return {value: origin for value, origin in found.items() if value not in (_BLANK, _alike(value))}


def origins_in(case: Case) -> tuple[str, ...]:
    return tuple(sorted(set(private_values(case).values())))


def withhold(client: Client, table: Classification) -> Classification:
    """Return the table for a case with a stand-in for each value that can have one."""
    if not (table.case and (values := private_values(table.case))):
        return table
    if without_all := _tested(client, table, dict.fromkeys(values, _BLANK)):
        return without_all
    for value in sorted(values, key=len, reverse=True):
        table = _without(client, table, value)
    return table


def _without(client: Client, table: Classification, value: str) -> Classification:
    for _ in range(_PROOFS):
        for stand_in in (_BLANK, _alike(value)):
            if changed := _tested(client, table, {value: stand_in}):
                return changed
        assert table.case
        if _in_eager(client, table, _substituted(table.case, {value: _alike(value)})) is None:
            break
        if not _tested(client, table, {}):
            return replace(table, case=_substituted(table.case, {value: _alike(value)}))
    return table


def drop_private_values(case: Case, context: Context) -> Iterator[Edit]:
    """A pass, since a smaller case may not need what a larger one did."""
    for value in sorted(private_values(case), key=len, reverse=True):  # one may be a part of another
        yield Edit(("private value", value), ready(_substituted(case, {value: _BLANK})))


def _alike(value: str) -> str:
    """Return a value of the same form, for code that checks a token's prefix or length, or parses a number."""
    prefix, rest = re.fullmatch(r"(?s)([a-z]{2,3}[_-]|[a-z]+://|)(.*)", value).groups()  # type: ignore[union-attr]
    return prefix + re.sub(r"\d", "1", re.sub(r"[^\W\d_]", lambda letter: "X" if letter[0].isupper() else "a", rest))


def _tested(client: Client, table: Classification, stand_ins: Mapping[str, str]) -> Classification | None:
    """Return the table for the changed case, if that still does what the table says."""
    assert table.case
    case, verdict = _substituted(table.case, stand_ins), table.verdict
    stage = verdict.stage if verdict else [each.stage for each in table.outcomes if each.status != "skipped"][-1]
    if (eager := _in_eager(client, table, case)) is None:
        return None
    with suppress(Unsupported):
        outcome = eager if stage == EAGER else client.run(case, stage, eager)
        if verdict is None:
            return None if outcome.divergences else replace(table, case=case)
        if same := next((found for found in outcome.divergences if _is_same(found, verdict, stand_ins)), None):
            same = replace(same, where=verdict.where, rank=verdict.rank)
            shown = replace(Outcome.diverged(same, seconds=outcome.seconds), inspection=table.outcome(stage).inspection)
            return replace(table.with_outcome(eager).with_outcome(shown), case=case, pinned=table.pinned and same)
    return None


def _in_eager(client: Client, table: Classification, case: Case) -> Outcome | None:
    """Return eager's outcome, if the case runs or fails there as the table's does."""
    with suppress(Unsupported):
        if bool((eager := client.run(case, EAGER)).divergence) == bool(table.outcome(EAGER).divergence):
            return eager
    return None


def _is_same(found: Divergence, verdict: Divergence, stand_ins: Mapping[str, str]) -> bool:
    """A message may quote the value, and then it quotes the stand-in."""
    message = verdict.message
    for value, stand_in in stand_ins.items():
        message = message.replace(value, stand_in)
    if message != verdict.message and gist(message) == gist(found.message):
        verdict = replace(verdict, gist=found.gist, site=found.site)
    return same_failure(found, verdict)


def _substituted(case: Case, stand_ins: Mapping[str, str]) -> Case:
    def substitute(text: str) -> str:
        for value in sorted(stand_ins, key=len, reverse=True):
            if text == value or text.endswith(f"={value}"):
                text = text.removesuffix(value) + stand_ins[value]
            elif value in text and len(value) > len(_BLANK) and not is_public(value):
                text = text.replace(value, stand_ins[value])
        return text

    return _map_strings(case, substitute)


def _map_strings(case: Case, change: Callable[[str], str]) -> Case:
    def code(text: Any) -> Any:
        if not text:
            return text
        tree = (constants := _Constants(change)).visit(ast.parse(text))
        return ast.unparse(tree) if constants.has_changed else text

    def leaf(value: Any) -> Any:
        return change(value) if type(value) is str else Code(code(value.text)) if type(value) is Code else value

    program, settings = case.program, case.settings
    if isinstance(program, Source):
        program = replace(program, body=code(program.body))
    else:
        program = program.map_nodes(lambda node: node.map_args(leaf))
    setup = tuple(replace(statement, text=code(statement.text)) for statement in case.setup)
    spelled = {name: code(getattr(settings, name)) for name in ("backend_code", "predicate_code", "saved_tensor_hooks")}
    changed = replace(case, program=program, setup=setup, calls=map_leaves(case.calls, leaf))
    return changed.with_settings(options=map_leaves(settings.options, leaf), **spelled)


class _Constants(ast.NodeTransformer):
    """Changes the constants that reprokit has written. Those inside a definition are the user's own code."""

    def __init__(self, change: Callable[[str], str]) -> None:
        self._change, self.has_changed = change, False

    def visit(self, node: ast.AST) -> Any:
        is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda)
        return node if is_definition else super().visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        value = old = node.value
        if type(old) is str:
            value = self._change(old)
        elif type(old) is bytes:
            value = self._change(old.decode("latin-1")).encode("latin-1")
        elif type(old) is int and old >= 10**5:  # such as a PIN
            value = int(text) if (text := self._change(str(old))).isdecimal() else 1
        self.has_changed |= value is not old and value != old
        return ast.Constant(value)

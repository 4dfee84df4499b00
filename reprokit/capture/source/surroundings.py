"""The command line and the variables that carried code reads. A replay has neither from the program.

A case holds their true values. Before it is written out, `minify.private_values` takes out those that it can spare.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from typing import Any

from reprokit.model.variables import CHANGES_RESULTS, ONLY_TOOLING

_DESCRIBES_THE_JOB = re.compile(r"RANK|WORLD_SIZE|MASTER_\w+|USER|LOGNAME|HOSTNAME|PYTEST_\w+")
COMMAND_LINE = "COMMAND_LINE"  # the variable that holds it in a case


class WithCommandLine(ast.NodeTransformer):
    """Puts that variable where code reads `sys.argv`, which a repro needs for itself."""

    is_used = False

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        is_read = isinstance(node.ctx, ast.Load) and ast.unparse(node) == "sys.argv"
        return self._expression(COMMAND_LINE) if is_read else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Attribute(_, "parse_args" | "parse_known_args"), [], []):
                node.args = [self._expression(f"{COMMAND_LINE}[1:]")]
        return self.generic_visit(node)

    def _expression(self, text: str) -> ast.expr:
        self.is_used = True
        return ast.parse(text, mode="eval").body


def variables_read_by(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """The user's own that are set. Torch's travel with every case."""
    for name in filter(None, map(_variable_read_by, ast.walk(tree))):
        is_ours = name in CHANGES_RESULTS or name in ONLY_TOOLING or _DESCRIBES_THE_JOB.fullmatch(name)
        if name in os.environ and not is_ours:
            yield name, os.environ[name]


def _variable_read_by(node: ast.AST) -> str | None:
    match node:
        case (
            ast.Call(reader, [ast.Constant(str() as name), *_])
            | ast.Subscript(reader, ast.Constant(str() as name), ast.Load())
            | ast.Compare(ast.Constant(str() as name), [ast.In() | ast.NotIn()], [reader])
        ) if re.fullmatch(r"(\w+\.)?(getenv|environ(\.get)?)", ast.unparse(reader)):
            return name
    return None

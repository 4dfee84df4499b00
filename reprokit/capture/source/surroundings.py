"""The command line and the variables that carried code reads. A replay has neither from the program."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from reprokit.model.variables import CHANGES_RESULTS, ONLY_TOOLING
from reprokit.protocol.environment import is_named_as_secret, looks_private

_DESCRIBES_THE_JOB = re.compile(r"RANK|WORLD_SIZE|MASTER_\w+|USER|LOGNAME|HOSTNAME|PYTEST_\w+")
_WITHHELD = "..."


def public_command_line(argv: list[str]) -> list[str]:
    """Without folders, and without values that look private or belong to an option such as `--token`."""
    words = [os.path.basename(word) for word in argv[:1]]
    for previous, word in pairwise(argv):
        if re.fullmatch(r"--?[A-Za-z][\w.-]*", word):
            words.append(word)
            continue
        option, value = re.fullmatch(r"(?s)([\w.+-]+=)?(.*)", word).groups("")  # type: ignore[union-attr]
        owner = option or (previous if previous.startswith("-") and "=" not in previous else "")
        words.append(option + (_WITHHELD if _is_private(owner, value) else value))
    return words


def _is_private(name: str, value: str) -> bool:
    return looks_private(value) or is_named_as_secret(name, value)


class WithCommandLine(ast.NodeTransformer):
    """Writes the words in where code reads `sys.argv`, which a repro needs for itself."""

    def __init__(self, words: list[str]) -> None:
        self._words = words

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        is_read = isinstance(node.ctx, ast.Load) and ast.unparse(node) == "sys.argv"
        return _literal(self._words) if is_read else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Attribute(_, "parse_args" | "parse_known_args"), [], []):
                node.args = [_literal(self._words[1:])]
        return self.generic_visit(node)


def _literal(words: list[str]) -> ast.expr:
    return ast.parse(repr(words), mode="eval").body


def variables_read_by(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """The user's own that are set and fit to publish. Torch's travel with every case."""
    for name in filter(None, map(_variable_read_by, ast.walk(tree))):
        is_ours = name in CHANGES_RESULTS or name in ONLY_TOOLING or _DESCRIBES_THE_JOB.fullmatch(name)
        if name in os.environ and not (is_ours or _is_private(name, os.environ[name])):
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

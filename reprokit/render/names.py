"""Workers speak of `args[3]`, as a repro's last lines do. Messages use the names that the user knows."""

from __future__ import annotations

import re
from dataclasses import replace

from reprokit.model.case import Case
from reprokit.model.graph import Graph
from reprokit.model.outcome import Divergence
from reprokit.render.forward import spell_forward

_ARGUMENT = re.compile(r"(?<![\w.])args\[(\d+)\]")


def with_names(text: str, case: Case) -> str:
    if not _ARGUMENT.search(text):
        return text
    shown = spell_forward(case).variables | case.labels
    names = [shown[name] for name in case.program.inputs]
    return _ARGUMENT.sub(lambda match: names[int(match[1])] if int(match[1]) < len(names) else match[0], text)


def in_users_terms(divergence: Divergence, case: Case) -> Divergence:
    """Give it the user's names, and the line of the statement that it points at."""
    nodes, line = case.program.nodes if isinstance(case.program, Graph) else (), divergence.line
    if line is not None:
        divergence = replace(divergence, source=nodes[line].location if 0 <= line < len(nodes) else None)
    return replace(divergence, message=with_names(divergence.message, case)) if divergence.probe else divergence

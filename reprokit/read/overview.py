"""`--list`: list the graphs of a file, without running or importing anything."""

from __future__ import annotations

from typing import Any

from reprokit.model.errors import CannotTest
from reprokit.read.symbols import symbols_of
from reprokit.read.target import Target


def overview(target: Target) -> list[dict[str, Any]]:
    if not target.graphs:
        raise CannotTest(
            f"--list: {target.name} is a script, whose graphs are known only once it runs. Leave out --list."
        )
    rows = []
    for number, found in enumerate(target.graphs, 1):
        row: dict[str, Any] = {"number": number, "file": found.file, "line": found.line or None, "title": found.title}
        try:
            listing = found.read()
            row |= {
                "ops": listing.graph.ops,
                "inputs": len(listing.inputs),
                "symbols": symbols_of(listing),
                "error": None,
            }
        except CannotTest as error:
            if len(target.graphs) == 1:
                raise
            row |= {"ops": None, "inputs": None, "symbols": [], "error": str(error)}
        rows.append(row)
    return rows

"""Known costs, which `--fail-on` lets pass. They go by the text of their line, so that moving it changes nothing."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from reprokit.model.costs import Cost
from reprokit.model.errors import CannotTest
from reprokit.model.outcome import Kind
from reprokit.protocol.redaction import redact
from reprokit.protocol.store import write_atomically

FORMAT = 1
_FIELDS = ("kind", "file", "code", "what")
_MARK = "reprokit_costs"

Key = tuple[str, ...]


def _key(cost: Cost, baseline: Path) -> Key:
    file = cost.at.file if cost.at else ""
    # Relative to the baseline, and for a package to wherever it is installed.
    file = file.rpartition("-packages/")[2] if "-packages/" in file else file and os.path.relpath(file, baseline.parent)
    return str(cost.kind), file, " ".join(cost.at.code.split()) if cost.at else "", redact(cost.what)


def read(baseline: Path) -> list[tuple[Key, int]]:
    try:
        stored = json.loads(baseline.read_bytes())
        if stored[_MARK] > FORMAT:
            raise CannotTest(f"{baseline} was written by a newer reprokit (format {stored[_MARK]}). Upgrade reprokit.")
        return [(tuple(entry[name] for name in _FIELDS), int(entry["count"])) for entry in stored["costs"]]
    except OSError as error:
        raise CannotTest(
            f"--baseline {baseline} cannot be read: {error.strerror}. --update-baseline writes one."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise CannotTest(f"{baseline} is not a baseline of costs ({error!r}). Mend it, or name another file.") from None


def with_known_marked(costs: list[Cost], known: list[tuple[Key, int]], baseline: Path) -> list[Cost]:
    """Each entry stands for one cost. A recompilation that happens more often than it did is new."""
    left, marked = list(known), []
    for cost in costs:
        fitting = [entry for entry in left if entry[0] == _key(cost, baseline)]
        fitting = [entry for entry in fitting if cost.kind is not Kind.RECOMPILE or cost.count <= entry[1]]
        if fitting:
            left.remove(min(fitting))
        marked.append(replace(cost, is_known=bool(fitting)))
    return sorted(marked, key=lambda cost: cost.order)


def write(baseline: Path, costs: Iterable[Cost]) -> None:
    entries = sorted((_key(cost, baseline), cost.count) for cost in costs)
    listed = [{**dict(zip(_FIELDS, key, strict=True)), "count": count} for key, count in entries]
    baseline.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(baseline, (json.dumps({_MARK: FORMAT, "costs": listed}, indent=2) + "\n").encode())

"""Graph breaks, recompilations and skipped CUDA graphs, as the program's own run met them."""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from reprokit.model.costs import NOT_TRIED, Cost, Goal
from reprokit.model.guards import FailedGuard
from reprokit.model.outcome import Kind, gist
from reprokit.protocol import events
from reprokit.protocol.events import CallRef

_RECOMPILES_IN_A_REPRO = 2  # one may be only Dynamo learning that a size varies
_FOR_EVALUATION = 2  # its mode, and no_grad


@dataclass(frozen=True)
class Counted:
    cost: Cost
    goal: Goal | None = None
    calls: tuple[CallRef, ...] = ()  # that met it
    guard: FailedGuard | None = None


def counted_costs(seen: list[Any]) -> list[Counted]:
    return [*_graph_breaks(seen), *_recompilations(seen), *_skipped_cuda_graphs(seen)]


def _grouped(seen: list[Any], kind: type, key: Any) -> Iterator[list[Any]]:
    """Group events by a key. Ranks repeat each other, so the process that met it most often stands for all."""
    groups: dict[Hashable, list[Any]] = {}
    for event in (event for event in seen if isinstance(event, kind)):
        groups.setdefault(key(event), []).append(event)
    for group in groups.values():
        ((process, _),) = Counter(event.call.process for event in group).most_common(1)
        yield [event for event in group if event.call.process == process]


def _field(text: str, name: str) -> str:
    return next(iter(re.findall(rf"(?m)^\s*{name}: (.*)", text)), "").strip()


def _headline(text: str) -> str:
    return text.strip().partition("\n")[0].strip()


def _graph_breaks(seen: list[Any]) -> Iterator[Counted]:
    for group in _grouped(seen, events.GraphBroke, lambda event: (event.innermost, _headline(event.text))):
        first: events.GraphBroke = group[0]
        headline, inner = _headline(first.text), first.innermost
        why = re.split(r"(?<=\w\w)\. (?=[A-Z])", _field(first.text, "Explanation"))[0]
        says_more = why and difflib.SequenceMatcher(None, headline, why).ratio() < 0.8
        message, what = f"{headline}: {why}" if says_more else headline, gist(headline)
        if inner and inner != first.at:
            message += f" (inside {os.path.basename(inner.file)}:{inner.line}: `{inner.code}`)"
            what += f" in {inner.code}"
        hint = _field(first.text, "Hint")
        cost = Cost(Kind.GRAPH_BREAK, what, message, first.at, len(group), hint and NOT_TRIED + hint)
        if skipped := next((event.skipped for event in group if event.skipped), None):
            why = (
                "the break is in a loop" if "graph break in loop" in first.text else "it cannot resume after the break"
            )
            cost = replace(cost, message=f"Dynamo compiles none of {skipped}, since {why}. {message}", is_dire=True)
        yield Counted(cost, Goal(Kind.GRAPH_BREAK, headline), tuple(event.call for event in group))


def _recompilations(seen: list[Any]) -> Iterator[Counted]:
    for group in _grouped(seen, events.Recompiled, lambda event: (event.function, event.guard.at, event.guard.what)):
        first: events.Recompiled = group[0]
        guard, is_past_limit = first.guard, any(event.is_past_limit for event in group)
        count = max(sum(not event.is_past_limit for event in group), 1)
        message = f"{first.function} is compiled again because {guard}"
        message += "; the limit is reached, so calls that fit no earlier code run eagerly" if is_past_limit else ""
        seconds = sum(event.seconds for event in group)
        cost = Cost(Kind.RECOMPILE, guard.what, message, guard.at, count, seconds=seconds, is_dire=is_past_limit)
        if guard.is_of_evaluation and count <= _FOR_EVALUATION and not is_past_limit:
            text = f"{first.function} is compiled once for training and once for evaluation, which is normal"
            cost = replace(cost, message=text, is_normal=True)
        goal = Goal(Kind.RECOMPILE, guard.marker, min(count, _RECOMPILES_IN_A_REPRO))
        yield Counted(cost, goal, tuple(event.call for event in group), guard)


def _skipped_cuda_graphs(seen: list[Any]) -> Iterator[Counted]:
    skips = [event for event in seen if isinstance(event, events.CudaGraphsSkipped)]
    for (at, reason), count in Counter(
        (skip.at, _headline(skip.text.split("Found from")[0])) for skip in skips
    ).items():
        yield Counted(Cost(Kind.SLOW, gist(reason), reason.rstrip(". "), at, count))

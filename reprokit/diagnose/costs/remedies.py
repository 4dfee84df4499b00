"""Remedies for costs. Each is tried on the recorded calls before it is suggested."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from reprokit.diagnose.costs.counted import Counted
from reprokit.model.case import Case, Statement
from reprokit.model.costs import NOT_TRIED, Goal, Measurement
from reprokit.model.errors import Unsupported
from reprokit.model.outcome import DYNAMO, Kind
from reprokit.pool.client import Client

_CONFIG = "torch._dynamo.config"
_FOR_BREAKS = {
    r"Tensor\.item\(\)|tolist\(\)|Data dependent operator": f"{_CONFIG}.capture_scalar_outputs = True",
    r"Dynamic shape operator": f"{_CONFIG}.capture_dynamic_output_shape_ops = True",
    r"builtin operator `print`": f"{_CONFIG}.reorderable_logging_functions.add(print)",
    r"RNN, GRU, or LSTM": f"{_CONFIG}.allow_rnn = True",
}
_MOST_FOR_A_GRAPH = 3
_ADVICE = {
    Kind.RECOMPILE: "keep it the same from call to call, or move the code that reads it out of the compiled function",
    Kind.COMPILE_TIME: "compile a repeated block in place of the whole model",
    Kind.SLOW: "leave this part uncompiled, with torch.compiler.disable",
    Kind.MEMORY: "leave this part uncompiled, with torch.compiler.disable",
}


@dataclass(frozen=True)
class Remedy:
    statement: str
    on_arguments: bool = False  # it runs before each call, and not once

    def __str__(self) -> str:
        return f"`{self.statement}`" + (" before the call" if self.on_arguments else "")


def advice(kind: Kind) -> str:
    return f"{NOT_TRIED}{_ADVICE[kind]}; `reprokit minify --for {kind}` finds the code that it takes."


def remedies_for(counted: Counted) -> list[Remedy]:
    if (guard := counted.guard) is None:
        return [Remedy(setting) for text, setting in _FOR_BREAKS.items() if re.search(text, counted.cost.message)]
    name = guard.name
    if guard.aspect == "size":
        return [Remedy(f"torch._dynamo.mark_dynamic({name}, {guard.dim})", True)]
    if guard.aspect == "value" and re.fullmatch(r"-?[\d.e-]+", guard.before or "") and not name.endswith(")"):
        setting = [Remedy(f"{_CONFIG}.allow_unspec_int_on_nn_module = True")] if "." in name else []
        return [Remedy(f"{name} = torch.tensor({name})", True), *setting]
    return []


class CallRemedies:
    """Counts all breaks and recompilations of recorded calls, so that a remedy cannot trade one for another."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._counts: dict[tuple[str, Goal, Remedy | None], float | None] = {}

    def hint(self, counted: Counted, calls: Case) -> str | None:
        """Return the first remedy that helps, else what was tried in vain, or None if nothing could be."""
        assert counted.goal
        own, every, tried = counted.goal, Goal(counted.goal.kind), []
        for remedy in remedies_for(counted):
            before, after = self._count(calls, every, None), self._count(calls, every, remedy)
            if not before or after is None:
                continue
            if after >= before or (own.kind is Kind.GRAPH_BREAK and self._change(calls, own, remedy) >= 0):
                tried.append(f"{remedy} does not help")
            elif "torch.tensor(" in remedy.statement and self._change(calls, Goal(Kind.GRAPH_BREAK), remedy) > 0:
                tried.append(f"{remedy} breaks the graph")
            else:
                what = "graph breaks" if own.kind is Kind.GRAPH_BREAK else "recompilations"
                where = "that call" if len(calls.calls) == 1 else f"{len(calls.calls)} of the calls"
                return f"Tested: {remedy} takes the {what} in {where} from {before:g} to {after:g}."
        return f"Tested: {'; '.join(tried)}. {counted.cost.hint}".strip() if tried else None

    def _change(self, calls: Case, goal: Goal, remedy: Remedy) -> float:
        before, after = self._count(calls, goal, None), self._count(calls, goal, remedy)
        return math.inf if before is None or after is None else after - before

    def _count(self, calls: Case, goal: Goal, remedy: Remedy | None) -> float | None:
        if (key := (calls.digest, goal, remedy)) not in self._counts:
            case = calls.with_settings(
                backend=DYNAMO, backend_code=None, mode=None, options={}, backward=False, goal=goal
            )
            how = {"on_arguments" if remedy.on_arguments else "setting": remedy.statement} if remedy else {}
            try:
                self._counts[key] = self._client.measure(case, **how).value
            except Unsupported:
                self._counts[key] = None
        return self._counts[key]


def hint_for_graph(client: Client, case: Case, before: Measurement) -> str:
    assert case.settings.goal
    tried = []
    for text, changed in list(_other_settings(case))[:_MOST_FOR_A_GRAPH]:
        try:
            after = client.measure(changed)
        except Unsupported:
            continue
        if not after.is_a_cost and after.value < before.value / 1.25:
            return f"Tested: {text}, {after.text}."
        tried.append(text)
    return (f"Tested: it is no better {' or '.join(tried)}. " if tried else "") + advice(case.settings.goal.kind)


def _other_settings(case: Case) -> Iterator[tuple[str, Case]]:
    for own in (s for s in case.setup if s.role == "config" and re.match(r"torch\._(inductor|functorch)\.", s.text)):
        yield f"without `{own.text}`", replace(case, setup=tuple(s for s in case.setup if s != own))
    if case.settings.mode or case.settings.options:
        yield "with torch.compile's default mode and options", case.with_settings(mode=None, options={})
    if case.settings.dynamic or any(tensor.dynamic_dims for _, tensor in case.all_tensors()):
        static = case.map_tensors(lambda _, tensor: replace(tensor, dynamic_dims=(), marks=(), static=False))
        yield "with `dynamic=False`", static.with_settings(dynamic=False)
    if any(node.op.startswith("conv") for node in case.graph.all_nodes()):
        setting = Statement("torch._inductor.config.layout_optimization = False", "config")
        yield f"with `{setting.text}`", replace(case, setup=(*case.setup, setting))

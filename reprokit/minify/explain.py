"""Work out what the failure needs and what does not matter. Every claim rests on a query."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from reprokit.minify.edit import Answer
from reprokit.minify.reducer import Reducer
from reprokit.model.case import Case
from reprokit.model.elements import rearranged
from reprokit.model.graph import Graph
from reprokit.model.outcome import is_compiling
from reprokit.model.tensors import Recorded, Tensor, contiguous_strides
from reprokit.protocol.store import Store
from reprokit.render.forward import spell_forward

# A topic is not called irrelevant while one of these is said to be needed.
_CONTRADICTED_BY = {
    "the recorded values": r" in \{[^}]*\}$|values of| between ",
    "sizes": r"passes at",
    "dynamic shapes": r"dynamic|static",
}


@dataclass(frozen=True)
class Explanation:
    needs: tuple[str, ...] = ()
    irrelevant: tuple[str, ...] = ()


def explain(reducer: Reducer, ask_more: bool) -> Explanation:
    """Return what the failure needs and what does not matter.

    The last sweep tried every simplification on the final case, so those that made it pass are what it needs.
    """
    case, needs = reducer.best, list(reducer.needs)
    topics = [topic for step in reducer.history for topic in (step.topic or "").split(", ") if topic]
    probes = [probe for probe in _probes(reducer) if probe[0] not in topics] if ask_more else []
    if len(case.calls) > 1 and case.settings.dynamic is None and "dynamic shapes" in topics + [p[0] for p in probes]:
        # Nothing marks a size as dynamic, and yet Dynamo makes it so once it has changed.
        static = reducer.ask([case.with_settings(dynamic=False)])[0] if ask_more else None
        if static is not Answer.FAILS:
            needs += ["automatic dynamic shapes"] if static is Answer.PASSES else []
            topics = [topic for topic in topics if topic != "dynamic shapes"]
            probes = [probe for probe in probes if probe[0] != "dynamic shapes"]
    for (topic, needed, _), answer in zip(probes, reducer.ask([probe[2] for probe in probes]), strict=True):
        if answer is Answer.FAILS:
            topics.append(topic)
        elif answer is Answer.PASSES:
            needs.append(needed)
    if isinstance(case.program, Graph) and case.program.ops > 1 and _every_op_was_tried(reducer):
        needs.insert(0, "together: " + " + ".join(node.op for node in case.graph.nodes))
    kept = [t for t in topics if not any(re.search(_CONTRADICTED_BY.get(t, re.escape(t)), need) for need in needs)]
    variables = spell_forward(case).variables
    named = (
        re.sub(r"\{(\w+)([^}]*)\}", lambda match: variables.get(match[1], match[1]) + match[2], need) for need in needs
    )
    return Explanation(_without_repeats(list(dict.fromkeys(named))), tuple(dict.fromkeys(kept)))


def _without_repeats(needs: list[str]) -> tuple[str, ...]:
    """Drop each need that another one extends: `requires_grad on x` says more than `requires_grad`."""
    return tuple(need for need in needs if not any(other.startswith(f"{need} ") for other in needs))


def _every_op_was_tried(reducer: Reducer) -> bool:
    nodes = reducer.best.graph.nodes
    return len(nodes) <= 8 and all(reducer.context.rejected.get(("cut", node.name)) is Answer.PASSES for node in nodes)


def _probes(reducer: Reducer) -> Iterator[tuple[str, str, Case]]:
    """Yield changes away from the simplest form: the topic, what is needed if the change passes, and the new case."""
    case, failure, store = reducer.best, reducer.context.failure, reducer.context.probes.store
    tensors = [tensor for _, tensor in case.all_tensors()]
    compiles = failure is not None and is_compiling(failure.stage)
    if compiles and case.settings.dynamic is None and any(t.numel > 1 and not t.dynamic_dims for t in tensors):
        yield "dynamic shapes", "static shapes", case.with_settings(dynamic=True)
    if case.launches_kernels or case.has_subclasses:
        return
    if all(tensor.contiguous and not tensor.storage for tensor in tensors) and any(
        tensor.numel > 1 for tensor in tensors
    ):
        yield "strides", "contiguous inputs", case.map_tensors(lambda _, tensor: _strided(tensor, store))
    dtypes = {tensor.dtype for tensor in tensors}
    if dtypes == {"float32"} and not any(isinstance(tensor.data, Recorded) for tensor in tensors):
        yield "float32 or float64", "float32", case.map_tensors(lambda _, tensor: replace(tensor, dtype="float64"))


def _strided(tensor: Tensor, store: Store) -> Tensor:
    return rearranged(tensor, store, tensor.shape, tuple(2 * step for step in contiguous_strides(tensor.shape)), 0)

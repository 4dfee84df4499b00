"""Have Inductor draw the random numbers that eager draws."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reprokit.compat.patching import replacement

_PASSES = "torch._inductor.fx_passes.post_grad"


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    """fallback_random alone lets Inductor reorder the draws, which is a fault only where the user has set it."""
    with contextlib.ExitStack() as stack:
        if not torch._inductor.config.fallback_random:
            stack.enter_context(replacement(f"{_PASSES}.reorder_for_locality", _undone_if_draws_move))
            stack.enter_context(replacement("torch._inductor.graph.GraphLowering.run_node", _with_draws_chained))
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        yield


def draws(node: Any) -> bool:
    """Tell whether a node's op draws random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _undone_if_draws_move(reorder: Callable[[Any], None]) -> Callable[[Any], None]:
    def reorder_for_locality(graph: Any) -> None:
        nodes = list(graph.nodes)
        reorder(graph)
        if list(filter(draws, graph.nodes)) != list(filter(draws, nodes)):
            for node, following in itertools.pairwise(nodes):
                node.append(following)

    return reorder_for_locality


def _with_draws_chained(lower: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Each draw depends on the one before it, so that the scheduler keeps them in order."""
    ir, last = torch._inductor.ir, weakref.WeakKeyDictionary[Any, str]()

    def run_node(lowering: Any, node: Any) -> Any:
        known = len(lowering.operations)
        result = lower(lowering, node)
        for operation in lowering.operations[known:] if draws(node) else ():
            if isinstance(operation, ir.ExternKernel) and not isinstance(operation, ir.MultiOutput):
                if lowering in last:
                    lowering.additional_star_deps[operation.get_operation_name()].add(last[lowering])
                last[lowering] = operation.get_name()
        return result

    return run_node

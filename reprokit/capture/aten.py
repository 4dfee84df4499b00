"""Lower a case to the ATen graphs that AOTAutograd makes of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from reprokit import compat
from reprokit.capture.fx import ConvertedGraph
from reprokit.model.case import Case
from reprokit.model.errors import Unsupported
from reprokit.model.graph import Graph, Location, Node, Ref
from reprokit.protocol.jobs import LowerToAten
from reprokit.worker import channel
from reprokit.worker.program import Program, RunFailed


@LowerToAten.handler
def lower(job: LowerToAten) -> list[Case]:
    run, case, decompose = job.run, job.case, job.decompose
    program, lowered = Program(run), []

    def record(module: fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        try:
            converted = ConvertedGraph(module, None, case.settings.dynamic is True)
        except Unsupported:
            return module.forward
        return partial(call, module, converted)

    def origin_of(node: Node) -> Location | None:
        """Return the user's line of the op that this one is part of."""
        at = node.location
        line = program.statement_at(at.line) if at and at.file == program.filename else None
        nodes = case.program.nodes if isinstance(case.program, Graph) else ()
        return nodes[line].location if line is not None and 0 <= line < len(nodes) else None

    def call(module: fx.GraphModule, converted: ConvertedGraph, *args: Any) -> Any:
        plain = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        graph = replace(converted.graph, outputs=tuple(out for out in converted.graph.outputs if isinstance(out, Ref)))
        graph = graph.map_nodes(lambda node: replace(node, location=origin_of(node)))
        found = replace(case, program=graph).with_calls([converted.call(plain, run.store)]).with_graph(graph)
        dynamic = True if converted.all_dynamic else case.settings.dynamic
        lowered.append(
            converted.in_its_world(found).with_settings(backward=False, no_gradient=(), autocast=(), dynamic=dynamic)
        )
        return module.forward(*args)

    channel.retire()
    compat.config.reset_compiler()
    compiled = torch.compile(
        program.model(), backend=compat.aot.aot_backend(record, record, decompose), dynamic=case.settings.dynamic
    )
    with contextlib.suppress(RunFailed):
        program.observe(compiled, len(case.calls) - 1)
    return lowered

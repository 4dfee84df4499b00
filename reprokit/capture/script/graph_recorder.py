"""A Dynamo backend that reports each graph and each call of it, and runs it eagerly."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils.hooks import unserializable_hook

from reprokit.capture.fx import ConvertedGraph
from reprokit.capture.site import CompileSite
from reprokit.core.errors import Collective, Unsupported
from reprokit.core.events import BackwardReached, CallRefused, GraphCalled, GraphFound, GraphReturned
from reprokit.worker import channel, compat
from reprokit.worker.exceptions import give_up_on_setup_problem

_graph_numbers = itertools.count()


def recording_backend(site: CompileSite, active: Callable[[], bool]) -> Callable[..., Any]:
    def record(module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        graph = _RecordedGraph(site, module)
        compat.graphs.checkpoint_as_eager_does(module)
        return lambda *args: graph.run(args) if active() else module.forward(*args)

    return record


class _RecordedGraph:
    def __init__(self, site: CompileSite, module: fx.GraphModule) -> None:
        self.site, self.module, self.number = site, module, next(_graph_numbers)
        self.announced = False
        self.converted: ConvertedGraph | None = None
        try:
            # Now, since Dynamo clears the graph's metadata once the backend has returned.
            self.definitions = site.definitions()
            self.converted = ConvertedGraph(module, self.definitions, site.dynamic is True)
        except Exception as error:
            self.problem = error

    def run(self, args: tuple[Any, ...]) -> Any:
        try:
            self._report_call(args)
        except Exception as error:  # the script must not see reprokit's troubles
            give_up_on_setup_problem(error)
            self.converted, self.problem = None, error
            reason = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
            channel.emit(GraphFound(self.number, reason))
            if isinstance(error, Collective):
                channel.emit(CallRefused(reason))
        tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        versions = {position: compat.tensors.version_of(tensor) for position, tensor in tensors.items()}
        outputs = self.module.forward(*args)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # a device-side assert belongs to this graph
        if self.converted:
            mutated = {
                position
                for position, tensor in tensors.items()
                if compat.tensors.version_of(tensor) != versions[position]
            }
            live = {index: out for index, out in enumerate(outputs) if isinstance(out, torch.Tensor) and out.grad_fn}
            channel.emit(GraphReturned(self.number, frozenset(self.converted.names_at(mutated)), frozenset(live)))
            for index, output in live.items():
                output.register_hook(unserializable_hook(torch.compiler.disable(partial(self._report_backward, index))))
        return outputs

    def _report_call(self, args: tuple[Any, ...]) -> None:
        if self.converted is None:
            raise self.problem
        if not self.announced:
            dynamic = True if self.converted.all_dynamic else self.site.dynamic
            channel.emit(GraphFound(self.number, self.site.case(self.converted.graph, [], self.definitions, dynamic)))
            self.announced = True
        channel.emit(GraphCalled(self.number, self.converted.call(args, self.site.setup.store)))

    def _report_backward(self, output: int, gradient: Any) -> None:
        channel.emit(BackwardReached(self.number, output))

"""Rewrite calls of torch.nn layers as functional ops, so that their weights are inputs like any other."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from reprokit import compat
from reprokit.capture.callables import target_of
from reprokit.model.errors import CannotTest
from reprokit.model.graph import Build, Code, Device, Graph, Namer, Node, Ref, map_leaves, substitute
from reprokit.read.listing import CALL_LAYER, Layer, Listing, Missing, Spec
from reprokit.recorder.values.snapshot import dtype_name
from reprokit.worker.constants import refuse, to_data

_NOT_LAYERS = re.compile(r"Module|Sequential|Container|Parameter|Buffer|Parallel|Lazy")


class _Call(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, count: int) -> None:
        super().__init__()
        self.layer, self.count = layer, count

    def forward(self, args: Any) -> Any:
        return self.layer(*(args[index] for index in range(self.count)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return False


class Layers:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.namer = Namer([*listing.inputs, *listing.graph.by_name])
        # A repr does not tell a layer's dtype. Without autocast it can only be that of the inputs.
        dtypes = {spec.dtype for spec in listing.inputs.values() if isinstance(spec, Spec) and "float" in spec.dtype}
        self.dtype = getattr(torch, dtypes.pop() if len(dtypes) == 1 and not listing.stated.autocast else "float32")
        self.names = {path: name for name, path in listing.paths.items()}

    def inline(self) -> None:
        listing, graph = self.listing, self.listing.graph
        for name, path in listing.paths.items():
            owner, _, attribute = path.rpartition(".")
            if isinstance(listing.inputs[name], Missing) and owner in listing.layers:
                listing.inputs[name] = self._spec(owner, attribute) or listing.inputs[name]
        nodes: list[Node] = []
        results: dict[str, Any] = {}
        for node in graph.nodes:
            node = node.rewired(results)
            if node.target == CALL_LAYER:
                results[node.name] = self._call(node, nodes)
            else:
                nodes.append(node)
        listing.graph = Graph(tuple(listing.inputs), tuple(nodes), substitute(graph.outputs, results))

    def _module(self, path: str) -> Any:
        layer = self.listing.layers[path]
        kind = getattr(torch.nn, layer.name.removeprefix("NonDynamicallyQuantizable"), None)
        try:
            if _NOT_LAYERS.search(layer.name) or not (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
                raise TypeError("it is no layer of torch.nn")
            args, kwargs = map_leaves((layer.args, layer.kwargs), _live)
            with torch.device("meta"):
                module = kind(*args, **kwargs).train(self.listing.stated.training)
            return module if "dtype" in kwargs else module.to(self.dtype)
        except Exception as error:
            raise CannotTest(
                f"{self.listing.at_node(f'self.{path}')}: the module {path}, a {layer.name}, cannot be made from its "
                f"printed form ({error}). Name its layer, as in --input '{path}=Linear(4,3)'."
            ) from None

    def _spec(self, path: str, attribute: str) -> Spec | None:
        tensor = self._module(path).state_dict(keep_vars=True).get(attribute)
        if tensor is None:
            return None
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        spec = Spec(dtype_name(tensor.dtype), tuple(tensor.shape), device=self.listing.layers[path].device)
        return replace(spec, parameter=is_parameter, requires_grad=is_parameter)

    def _input(self, path: str, value: Any) -> Ref:
        if path not in self.names:
            name = self.names[path] = self.namer.fresh(re.sub(r"\W|^(?=\d)", "_", path, flags=re.ASCII))
            self.listing.inputs[name], self.listing.paths[name] = value, path
        return Ref(self.names[path])

    def _call(self, call: Node, nodes: list[Node]) -> Any:
        path, *args = call.args
        module = self._module(path)
        compat.modules.skip_rank_check(module)
        try:
            traced = None if call.kwargs else _Tracer().trace(_Call(module, len(args)))
        except Exception:  # its Python depends on its inputs, as an LSTM's does
            traced = None
        if traced is None:
            whole = self._input(path, _whole(self.listing.layers[path], self.listing.stated.training))
            nodes.append(replace(call, target=".forward", args=(whole, *args)))
            return Ref(call.name)
        values: dict[fx.Node, Any] = {}
        for step in traced.nodes:
            given = to_data((tuple(step.args), step.kwargs), other=lambda v: values[v] if v in values else refuse(v))
            if step.op == "placeholder":
                values[step] = args
            elif step.op == "get_attr":
                attribute = step.target.removeprefix("layer.")
                values[step] = self._input(f"{path}.{attribute}", self._spec(path, attribute))
            elif step.op == "output":
                return given[0][0]
            elif given[0] and given[0][0] is args:
                values[step] = args[given[0][1]]
            else:
                target = f".{step.target}" if step.op == "call_method" else target_of(step.target)
                nodes.append(Node(self.namer.fresh(step.name), target, given[0], given[1], call.location))
                self.listing.lines[nodes[-1].name] = self.listing.lines.get(call.name, 0)
                values[step] = Ref(nodes[-1].name)
        raise AssertionError("a traced graph ends in its output")


def _live(value: Any) -> Any:
    return getattr(torch, value.text.removeprefix("torch.")) if isinstance(value, Code) else value


def _whole(layer: Layer, training: bool) -> Build:
    made = Build(f"torch.nn.{layer.name}", layer.args, {**layer.kwargs, "device": Device(layer.device or "cpu")})
    return made if training else Build("torch.nn.Module.eval", (made,))

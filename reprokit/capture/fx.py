"""An FX graph from Dynamo or AOTAutograd as a Graph that can be compiled again."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import fx

from reprokit import compat
from reprokit.capture.callables import normalised, target_of
from reprokit.capture.groups import Groups
from reprokit.capture.kernels import launch
from reprokit.capture.source.definitions import Definitions
from reprokit.capture.source.objects import Objects
from reprokit.compat.origins import is_torchs_or_ours
from reprokit.model.case import Call, Case
from reprokit.model.errors import NeedsRanks, Unsupported
from reprokit.model.graph import IN_PLACE, Build, Code, Graph, Location, Namer, Node, Ref, plain_name
from reprokit.model.tensors import Tensor
from reprokit.protocol.store import Store
from reprokit.recorder.values.snapshot import Snapshots
from reprokit.recorder.values.subclasses import is_traceable
from reprokit.worker.constants import refuse, to_data

_CHECKPOINT = "torch.ops.higher_order.tag_activation_checkpoint"
_FLEX_ATTENTION = "torch.ops.higher_order.flex_attention"
_TRITON_KERNEL = "torch.ops.higher_order.triton_kernel_wrapper_mutation"
_FROM_LOCAL = "torch.distributed.tensor.DTensor.from_local"
_NEEDS_NO_PEER = re.compile(r"\.(from_local|wait_tensors?|_wrap_tensor_autograd)\b")
_ASKS_FOR_RANK = re.compile(r"\b(get_rank|get_world_size|is_initialized)\(")
_WITH_LAST_ARGUMENTS = "(lambda function, *last: lambda *first: function(*first, *last))"


@dataclass(frozen=True)
class _Input:
    position: int | None  # among the arguments; None for a constant of the graph
    constant: Any = None
    boxed_float: bool = False
    dynamic_dims: tuple[int, ...] = ()


class ConvertedGraph:
    """`definitions` takes in code from outside torch. With `all_dynamic`, the user passed dynamic=True."""

    def __init__(self, module: fx.GraphModule, definitions: Definitions | None, all_dynamic: bool) -> None:
        self._definitions = definitions
        self._inputs: dict[str, _Input] = {}
        self.labels: dict[str, str] = {}  # what the user calls each input
        self._groups, self.is_distributed = Groups(), False
        self._has_symbolic_int = False
        self.graph = self._convert(module, top_level=True)
        # Only dynamic=True makes a plain int symbolic from the first call on.
        self.all_dynamic = all_dynamic or self._has_symbolic_int

    def spell_subclasses(self, args: Sequence[Any]) -> None:
        """Take in the classes and meshes that the inputs need, which must be there before the first call is."""
        for value in filter(is_traceable, self.arguments(args)):
            self._data(value, lambda tensor: None)

    def in_its_world(self, case: Case) -> Case:
        """Add the process groups. Carried code, such as a pass, may ask for its rank too."""
        asks = any(s.role == "definition" and _ASKS_FOR_RANK.search(s.text) for s in case.setup)
        world = compat.distributed.current_world() if self.is_distributed or asks else None
        setup = tuple(dict.fromkeys([*case.setup, *self._groups.statements]))
        return replace(case, setup=setup).with_settings(world=world)

    def _data(self, value: Any, tensor: Callable[[Any], Any]) -> Any:
        def other(item: Any) -> Any:
            if mesh := self._mesh(item):
                return mesh
            return (
                Objects(self._definitions, tensor).data(item)
                if self._definitions and is_traceable(value)
                else refuse(item)
            )

        return to_data(value, tensor, other)

    def _mesh(self, value: Any) -> Code | None:
        if (mesh := compat.distributed.mesh_in(value)) is None:
            return None
        self.is_distributed = True
        return self._groups.mesh(mesh)

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        """Return the live values of the graph's inputs, from the arguments that the backend's function gets."""
        values = [
            source.constant if source.position is None else args[source.position] for source in self._inputs.values()
        ]
        return [float(v) if source.boxed_float else v for v, source in zip(values, self._inputs.values(), strict=True)]

    def identities(self, args: Sequence[Any]) -> list[Any]:
        """Return something that is equal for two calls with the same inputs."""
        return [
            id(value) if isinstance(value, torch.Tensor) else repr(compat.fakes.hint_of(value))
            for value in self.arguments(args)
        ]

    def call(self, args: Sequence[Any], store: Store) -> Call:
        snapshots, arguments = Snapshots(store), self.arguments(args)
        snapshots.expect(arguments)
        values = []
        for source, live in zip(self._inputs.values(), arguments, strict=True):
            value: Any = self._data(compat.fakes.hint_of(live), snapshots.take)
            if isinstance(value, Tensor):
                static = (
                    self.all_dynamic
                    and not (source.dynamic_dims or value.parameter)
                    and max(value.shape, default=0) > 1
                )
                value = replace(value, static=static, dynamic_dims=() if self.all_dynamic else source.dynamic_dims)
            values.append(value)
        return tuple(values)

    def _convert(self, module: fx.GraphModule, top_level: bool) -> Graph:
        namer = Namer(node.name for node in module.graph.nodes if node.op != "placeholder")
        values: dict[fx.Node, Any] = {}
        nodes: list[Node] = []

        def data(value: Any) -> Any:
            return to_data(
                value,
                other=lambda item: values[item] if isinstance(item, fx.Node) else self._mesh(item) or refuse(item),
            )

        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        values.update({node: Ref(namer.fresh(plain_name(node.name))) for node in placeholders})
        if top_level:
            nodes += self._take_inputs(placeholders, values)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(module, node, namer, top_level)
            elif node.op == "call_module":
                raise Unsupported(f"a graph that calls the module {node.target} is not supported")
            elif node.target == "item" and top_level and compat.graphs.is_boxed_float(node.args[0]):
                values[node] = values[node.args[0]]
            elif node.op in ("call_function", "call_method"):
                nodes.append(self._node(node, data(tuple(node.args)), data(node.kwargs)))
                values[node] = Ref(node.name)
            elif node.op == "output":
                outputs = data(node.args[0])
        if top_level:
            outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
            return Graph(tuple(self._inputs), tuple(nodes), tuple(outputs))
        return Graph(tuple(values[node].name for node in placeholders), tuple(nodes), outputs)

    def _take_inputs(self, placeholders: list[fx.Node], values: dict[fx.Node, Any]) -> list[Node]:
        """A symbol that is a tensor's size is read from that tensor, which keeps the two tied."""
        readers: dict[Any, tuple[str, tuple[Any, ...]]] = {}
        for node in placeholders:
            if (
                isinstance(example := compat.graphs.example_value(node), torch.Tensor)
                and example.layout == torch.strided
            ):
                for method, sizes in ((".size", example.shape), (".stride", example.stride())):
                    for dim, size in enumerate(sizes):
                        readers.setdefault(compat.fakes.symbol_of(size), (method, (values[node], dim)))
        readers.pop(None, None)
        reads = []
        for position, node in enumerate(placeholders):
            example, name = compat.graphs.example_value(node), values[node].name
            if isinstance(example, torch.Tensor):
                if label := compat.graphs.users_name(node):
                    self.labels[name] = label
                self._inputs[name] = _Input(position, None, compat.graphs.is_boxed_float(node), _dynamic_dims(example))
                self._has_symbolic_int |= is_traceable(example) and bool(_dynamic_dims(example))
            elif compat.distributed.mesh_in(example) is not None:
                values[node] = self._mesh(example) if node.users else None
            elif node.users and compat.fakes.symbol_of(example) in readers:
                values[node] = Ref(f"size_{position}_0")
                reads.append(Node(values[node].name, *readers[compat.fakes.symbol_of(example)]))
            elif node.users:
                self._inputs[name] = _Input(position)
                self._has_symbolic_int |= compat.fakes.symbol_of(example) is not None
        return reads

    def _attribute(self, module: fx.GraphModule, node: fx.Node, namer: Namer, top_level: bool) -> Any:
        value = reduce(getattr, node.target.split("."), module)
        if isinstance(value, fx.GraphModule):
            return self._convert(value, top_level=False)
        if not (isinstance(value, torch.Tensor) and top_level):
            return self._mesh(value) or to_data(value)
        name = namer.fresh("constant")
        self._inputs[name] = _Input(None, value)
        return Ref(name)

    def _node(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        reference = self._definitions.reference if self._definitions else None
        if method := compat.distributed.dtensor_method(node.target):
            name, constants, keywords = self._data(method, refuse)
            args, kwargs = (*args, *constants), {**keywords, **kwargs}
            target = _FROM_LOCAL if name == "from_local" else f".{name}"
        else:
            target = f".{node.target}" if node.op == "call_method" else target_of(node.target, reference)
        example = compat.graphs.example_value(node)
        if target == _CHECKPOINT:
            if (context_fn := compat.graphs.checkpoint_context_fn(node)) and self._definitions:
                kwargs = {**kwargs, "context_fn": Code(self._definitions.spell(context_fn))}
            target = "torch.utils.checkpoint.checkpoint"
        elif target == _FLEX_ATTENTION:
            args = flex_arguments(*args)
        elif target == _TRITON_KERNEL and self._definitions:
            target, args, kwargs = launch(kwargs, self._definitions.decorated)
        elif "triton_kernel_wrapper" in target:
            raise Unsupported("a user-defined Triton kernel is not supported in an ATen graph")
        elif (at := compat.distributed.group_position(target)) is not None and isinstance(args[at], str):
            args, self.is_distributed = (*args[:at], self._groups.group(args[at]), *args[at + 1 :]), True
        elif compat.distributed.is_distributed(target) and not _NEEDS_NO_PEER.search(target):
            raise NeedsRanks(f"the collective {Node('', target).op} is not supported")
        elif target in IN_PLACE and not isinstance(compat.graphs.example_value(node.args[0]), torch.Tensor):
            target = "operator." + {"iand": "and_", "ior": "or_"}.get(op := target.removeprefix("operator."), op[1:])
        return normalised(Node(node.name, target, args, kwargs, _location(node), _dynamic_dims(example)))


def flex_arguments(*args: Any) -> tuple[Any, ...]:
    """Dynamo reads the op only in the form without the captured tensors, so the functions capture them again."""
    query, key, value, score_mod, (*blocks, mask_mod), scale, options, score_captures, mask_captures = args

    def capturing(function: Graph, captures: Any) -> Any:
        return Build(_WITH_LAST_ARGUMENTS, (function, *captures)) if captures else function

    return (
        query,
        key,
        value,
        capturing(score_mod, score_captures),
        (*blocks, capturing(mask_mod, mask_captures)),
        scale,
        options,
    )


def _dynamic_dims(example: Any) -> tuple[int, ...]:
    if not isinstance(example, torch.Tensor) or example.is_nested:
        return ()
    return tuple(dim for dim, size in enumerate(example.shape) if compat.fakes.symbol_of(size) is not None)


def _location(node: fx.Node) -> Location | None:
    frames = Location.all_in(node.meta.get("stack_trace") or "")
    own = [at for at in frames if not is_torchs_or_ours(at.file)]
    return replace(own[-1], module=compat.graphs.module_path(node)) if own else None

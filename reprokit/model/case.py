"""A Case is everything that one test needs: a program, its inputs and its settings."""

from __future__ import annotations

import ast
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reprokit.model.collectives import World
from reprokit.model.costs import Goal
from reprokit.model.graph import LAUNCH, Device, Graph, Location, Node, Subclass, leaves, map_leaves
from reprokit.model.outcome import EXPORTING
from reprokit.model.tensors import Literal, Random, Recorded, Tensor, itemsize

SHORT_LITERAL = 8  # up to this many elements, writing them all out reads better than planting some

_FACTORIES = frozenset(
    {"tensor", "as_tensor", "scalar_tensor", "arange", "linspace", "logspace", "eye", "full", "zeros", "ones", "empty"}
    | {"empty_strided", "rand", "randn", "randint", "randperm", "tril_indices", "triu_indices", "hann_window"}
)

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}  # of each fused recurrent op

Call = tuple[Any, ...]  # one value for each input of the program
KEEPS_THE_GRAPH = ("retain_graph", "create_graph", "vmap")


@dataclass(frozen=True)
class Source:
    """A function body, for failures that do not survive as a graph."""

    inputs: tuple[str, ...]
    body: str
    origins: tuple[Location, ...] = field(default=(), repr=False, compare=False)
    # A scenario is not compiled as a whole. It builds its own objects, and calls COMPILER on some of them.
    is_scenario: bool = False

    @cached_property
    def ops(self) -> int:
        return ops_in(self.body)


COMPILER = "self.compiler"


def ops_in(text: str) -> int:
    return sum(isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp) for node in ast.walk(ast.parse(text)))


# A call of the user's program as it was. Each of its calls holds a Snapshot, and no repro can be written of it.
WHOLE_CALL = Source(("model", "args", "kwargs", "reached"), "return model(*args, **kwargs)")


@dataclass(frozen=True)
class Statement:
    """Module-level code that a case depends on. Its role is `import`, `definition` or `config`."""

    text: str
    role: str


AOT_COMPILE = "aot_compile"
OWN_BUFFERS = "own buffers"  # an AOTInductor package, which changes its copy of the model's buffers
STAND_IN = '"eager"'  # the code for a backend that cannot be copied
# The functions of torch._inductor that take a graph, each as a backend.
DIRECT_BACKENDS = {
    "compile": "torch._inductor.compile",
    "standalone_compile": "lambda graph, inputs, **rest: "
    'torch._inductor.standalone_compile(graph, inputs, dynamic_shapes="from_tracing_context", **rest)',
}


@dataclass(frozen=True)
class Settings:
    backend: str = "inductor"  # the name of the last stage
    backend_code: str | None = None  # the expression for a backend that has no registered name
    predicate_code: str | None = None  # the expression for the user's own test of failure
    strict_export: bool = False
    mode: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    fullgraph: bool = False
    dynamic: bool | None = None
    grad_mode: str = "enable_grad"  # or no_grad, or inference_mode
    autocast: tuple[tuple[str, str], ...] = ()  # (device type, dtype)
    backward: bool = False
    second_backward: str | None = None  # how the one before it is run: one of KEEPS_THE_GRAPH
    no_gradient: tuple[str, ...] = ()  # outputs that the target's backward pass did not reach
    outside_fake_mode: bool = False  # the target also calls it on fake tensors without entering their mode
    seed: int = 0
    env: tuple[tuple[str, str], ...] = ()
    graph_caches: bool = False  # they are on, and start empty
    keeps_outputs: bool = False  # each result is read only after one more call
    checkpointed: bool = False  # earlier calls are recomputed after each one
    cotangent_scale: float | None = None
    saved_tensor_hooks: str | None = None  # the pack and the unpack hook, as arguments
    retained: tuple[str, ...] = ()  # outputs whose own gradient the target reads
    world: World | None = None  # it needs a process group
    ddp_bucket_bytes: int | None = None  # it is split as DistributedDataParallel has it
    goal: Goal | None = None  # what the stage COST measures
    entry: str | None = None  # AOT_COMPILE or OWN_BUFFERS

    @property
    def hides_its_graphs(self) -> bool:
        """Tell whether only whole calls can be recorded of what is compiled this way."""
        return self.backend in EXPORTING or self.entry is not None

    @property
    def complexity(self) -> int:
        compiling = (self.mode, self.fullgraph, self.dynamic is not None, self.strict_export)
        flags = (*compiling, self.backward, self.second_backward, self.no_gradient, self.outside_fake_mode)
        around = (self.graph_caches, self.keeps_outputs, self.checkpointed, self.cotangent_scale, self.retained)
        needs = (self.saved_tensor_hooks, self.world, self.ddp_bucket_bytes, self.goal, self.entry)
        grad_mode = ("enable_grad", "no_grad", "inference_mode").index(self.grad_mode)
        return (
            sum(map(bool, flags + around + needs))
            + grad_mode
            + len(self.options)
            + len(self.autocast)
            + len(self.env)
            + (self.world.size if self.world else 0)
        )


@dataclass(frozen=True)
class Case:
    program: Graph | Source
    calls: tuple[Call, ...]
    settings: Settings = field(default_factory=Settings)
    setup: tuple[Statement, ...] = ()
    names: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # to show for inputs that cuts made
    labels: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # what the user calls each input

    @property
    def graph(self) -> Graph:
        assert isinstance(self.program, Graph)
        return self.program

    @property
    def is_snapshot(self) -> bool:
        return self.program == WHOLE_CALL

    @property
    def is_scenario(self) -> bool:
        return isinstance(self.program, Source) and self.program.is_scenario

    @cached_property
    def digest(self) -> str:
        # By repr, since == confuses 0.0 with -0.0 and 1 with True, and NaN with nothing.
        return hashlib.sha1(repr(self).encode(errors="backslashreplace")).hexdigest()

    @cached_property
    def distinct_calls(self) -> dict[int, list[int]]:
        """For the first of each set of equal calls, the indices of them all."""
        groups: dict[str, list[int]] = {}
        for index, call in enumerate(self.calls):
            groups.setdefault(repr(call), []).append(index)
        return {indices[0]: indices for indices in groups.values()}

    def tensors(self, call: int = -1) -> dict[str, Tensor]:
        """The tensors of one call, by a label that is the same in every call."""
        found: dict[str, Tensor] = {}
        self._map_call(self.calls[call], found.setdefault)
        return found

    def all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for call in self.distinct_calls:
            yield from self.tensors(call).items()

    def data_keys(self) -> set[str]:
        """The files of the store that its tensors need."""
        return {tensor.data.key for _, tensor in self.all_tensors() if isinstance(tensor.data, Recorded)}

    def map_tensors(self, change: Callable[[str, Tensor], Tensor]) -> Case:
        return self.with_calls([self._map_call(call, change) for call in self.calls])

    def _map_call(self, call: Call, change: Callable[[str, Tensor], Tensor]) -> Call:
        def map_input(name: str, value: Any) -> Any:
            labels = (f"{name}[{index}]" for index in itertools.count())
            if isinstance(value, Tensor):
                return change(name, value)
            return map_leaves(value, lambda leaf: change(next(labels), leaf) if isinstance(leaf, Tensor) else leaf)

        return tuple(map(map_input, self.program.inputs, call))

    def with_calls(self, calls: list[Call]) -> Case:
        return replace(self, calls=tuple(map(drop_lone_labels, calls)))

    def with_settings(self, **changes: Any) -> Case:
        return replace(self, settings=replace(self.settings, **changes))

    def with_graph(self, graph: Graph, new_inputs: list[dict[str, Any]] | None = None) -> Case:
        """Swap the graph. Inputs that it does not use go; `new_inputs` has the added ones, call by call."""
        names = tuple(name for name in graph.inputs if name in graph.used)
        calls = []
        for call, added in zip(self.calls, new_inputs or [{}] * len(self.calls), strict=True):
            values = {**dict(zip(self.program.inputs, call, strict=True)), **added}
            calls.append(tuple(values[name] for name in names))
        no_gradient = tuple(name for name in self.settings.no_gradient if name in graph.used)
        case = replace(self, program=replace(graph, inputs=names)).with_calls(calls)
        return case.with_settings(no_gradient=no_gradient)

    @cached_property
    def devices(self) -> frozenset[str]:
        values: list[Any] = [self.calls[index] for index in self.distinct_calls]
        if isinstance(self.program, Graph):
            values += [(node.args, node.kwargs) for node in self.program.all_nodes()]
        found = {leaf.device for leaf in leaves(values) if isinstance(leaf, Tensor)}
        return frozenset(found | {leaf.name for leaf in leaves(values) if isinstance(leaf, Device)})

    @cached_property
    def uses_private_calls(self) -> bool:
        """Dynamo writes mode switches and torch.func transforms as calls into torch's private parts."""
        nodes = self.program.all_nodes() if isinstance(self.program, Graph) else ()
        return any("._" in node.target and not node.target.startswith("torch.ops.") for node in nodes)

    @cached_property
    def launches_kernels(self) -> bool:
        """A Triton kernel checks no size, stride or dtype: with other ones it would read out of bounds."""
        return isinstance(self.program, Graph) and any(node.op == LAUNCH for node in self.program.all_nodes())

    @cached_property
    def has_subclasses(self) -> bool:
        nodes = self.program.all_nodes() if isinstance(self.program, Graph) else ()
        given = (value for call in self.calls[-1:] for value in call)
        return any(isinstance(value, Subclass) for value in given) or any(node.op == "from_local" for node in nodes)

    @property
    def uses_cuda(self) -> bool:
        return any(device.startswith("cuda") for device in self.devices)

    def on_device(self, device: str) -> Case:
        """From one GPU to another, what is on the CPU stays there."""
        kind = device.partition(":")[0]
        stays = "cpu" if self.uses_cuda else None

        def move(leaf: Any) -> Any:
            return Device(device) if isinstance(leaf, Device) and leaf.name != stays else leaf

        def moved(node: Node) -> Node:
            node = node.map_args(move)
            if node.op in ("_enter_autocast", "wrap_with_autocast") and node.args[:1] != (stays,):
                return replace(node, args=(kind, *node.args[1:]))
            if node.kwargs.get("pin_memory") is True and kind == "cpu":
                return replace(node, kwargs={**node.kwargs, "pin_memory": False})
            # A factory that names no device makes its tensor on the CPU.
            is_factory = node.target.startswith("torch.") and node.op in _FACTORIES and not stays and kind != "cpu"
            return replace(node, kwargs={**node.kwargs, "device": Device(device)}) if is_factory else node

        case = self.map_tensors(lambda _, tensor: replace(tensor, device=move(Device(tensor.device)).name))
        program = case.program.map_nodes(moved) if isinstance(case.program, Graph) else case.program
        case = replace(case, program=program, calls=map_leaves(case.calls, move))
        return case.with_settings(autocast=tuple((kind, dtype) for _, dtype in self.settings.autocast[-1:]))

    def measure(self) -> dict[str, int]:
        """The size as reports give it. Tensors that share memory count once."""
        return dict(self._measured)

    @cached_property
    def _measured(self) -> dict[str, int]:
        storages: dict[str, int] = {}
        for label, tensor in self.tensors().items():
            key = tensor.storage or label
            storages[key] = max(storages.get(key, 0), tensor.stored * itemsize(tensor.dtype))
        ops = self.program.ops
        if isinstance(self.program, Source):
            reached = reachable(self.setup, f"{self.program.body} {self.calls[-1]!r}")
            ops += sum(ops_in(statement.text) for statement in reached)
        return {"ops": ops, "inputs": len(storages), "input_bytes": sum(storages.values())}

    @cached_property
    def size(self) -> tuple[int, ...]:
        """The order in which cases get simpler. Every accepted edit lowers it, so reduction ends."""
        tensors = [tensor for _, tensor in self.all_tensors()]
        if isinstance(self.program, Graph):
            steps, outputs = self.program.ops, len(leaves(self.program.outputs))
            constants = leaves([(node.args, node.kwargs) for node in self.program.all_nodes()])
        else:
            steps, outputs, constants = sum(1 for _ in ast.walk(ast.parse(self.program.body))), 0, []
        return (
            steps,
            len(self.calls),
            len(self.distinct_calls),
            outputs,
            sum(len(statement.text) for statement in self.setup),
            self.uses_cuda,
            self.settings.complexity,
            sum(tensor.numel for tensor in tensors),
            sum(map(_data_cost, tensors)),
            sum(len(tensor.shape) + _oddities(tensor) for tensor in tensors),
            len(self.program.inputs),
            len(constants),
            sum(abs(constant) for constant in constants if type(constant) is int),
            len(repr([self.calls[index] for index in self.distinct_calls])),
        )


def reachable(setup: tuple[Statement, ...], text: str) -> list[Statement]:
    """Return the statements that bind a name which this text uses, directly or through other statements."""
    found: list[Statement] = []
    words = set(re.findall(r"(?<![\w.])\w+", text))
    while new := [
        s for s in setup if s not in found and s.role != "config" and bound_name(s.text) in words - {"torch"}
    ]:
        found += new
        words.update(word for statement in new for word in re.findall(r"(?<![\w.])\w+", statement.text))
    return found


def bound_name(text: str) -> str | None:
    match = re.search(
        r"^(?:def|class) (\w+)|^(\w+) = |^(?:import|from) .* as (\w+)$|^(?:from \S+ )?import (\w+)", text, re.M
    )
    return match and next(filter(None, match.groups()))


def recurrent_nodes(case: Case) -> list[Node]:
    nodes = case.program.nodes if isinstance(case.program, Graph) else ()
    return [node for node in nodes if node.op in GATES and len(node.args) == 9]


def drop_lone_labels(call: Call) -> Call:
    """A storage or identity that one tensor alone has is not shared, and needs no label."""
    tensors = [leaf for leaf in leaves(call) if isinstance(leaf, Tensor)]
    storages, identities = Counter(t.storage for t in tensors), Counter(t.identity for t in tensors)

    def drop(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.storage and storages[leaf.storage] == 1:
            leaf = replace(leaf, storage=None)
        if isinstance(leaf, Tensor) and leaf.identity and identities[leaf.identity] == 1:
            leaf = replace(leaf, identity=None)
        return leaf

    return map_leaves(call, drop)


def _data_cost(tensor: Tensor) -> int:
    if isinstance(tensor.data, Recorded):
        start, end = tensor.data.kept or (0, tensor.numel)
        return 10**6 + min(end - start, tensor.numel)
    if isinstance(tensor.data, Literal):
        return 3 if tensor.stored <= SHORT_LITERAL else 10**3
    if tensor.planted:
        return 3 + len(tensor.planted)
    return 0 if tensor.data == Random() else 2


def _oddities(tensor: Tensor) -> int:
    return sum(
        (
            not tensor.contiguous,
            tensor.offset > 0,
            tensor.stored > tensor.extent,
            tensor.storage is not None,
            tensor.identity is not None,
            tensor.requires_grad,
            tensor.parameter,
            not tensor.leaf,
            tensor.conjugate,
            len(tensor.dynamic_dims),
            tensor.static,
            len(tensor.marks),
            tensor.dtype != "float32",
        )
    )

"""A torch-level graph as plain data, so that it can be edited and stored without importing torch."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reprokit.model.paths import near

LAUNCH = "triton_kernel"  # `add.triton_kernel(grid, **arguments)` is the node for `add[grid](**arguments)`
WAITS = ("wait_tensor", "wait_tensors")
BINARY = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@"},
    **{"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
}
IN_PLACE = {f"operator.i{name.rstrip('_')}": f"{symbol}=" for name, symbol in BINARY.items()}
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "linear")
_MOVES = frozenset(
    """view reshape transpose permute t expand contiguous clone to squeeze unsqueeze flatten unflatten getitem getattr
    split chunk size dropout""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Ref:
    """The value of an input or an earlier node."""

    name: str


@dataclass(frozen=True)
class Code:
    """A constant as Python source, such as `torch.float32`."""

    text: str


@dataclass(frozen=True)
class Device:
    name: str


@dataclass(frozen=True)
class Build:
    """An object made by a call, such as a dataclass. A callee `.name` is a method of the first argument."""

    callee: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Subclass(Build):
    """A tensor of a subclass, such as a DTensor, made from the plain tensors among the arguments."""


@dataclass(frozen=True)
class Location:
    """The line of the user's source that an op came from."""

    file: str
    line: int
    code: str
    module: str | None = None

    @property
    def place(self) -> str:
        return f"{near(self.file)}:{self.line}"

    @property
    def module_in_words(self) -> str | None:
        """A Sequential's children have numbers for names, which say nothing alone."""
        return f"layer {self.module}" if self.module and self.module[0].isdigit() else self.module

    @staticmethod
    def all_in(stack_trace: str) -> list[Location]:
        """Parse the frames of a stack trace, outermost first.

        A frame whose source Python could not find has no code.
        """
        frames = re.findall(r'File "([^"]+)", line (\d{1,9}), in .*(?:\n(?!\s*File ")(.*))?', stack_trace)
        return [Location(file.replace("\0", ""), int(line), code.strip()) for file, line, code in frames]


@dataclass(frozen=True)
class Node:
    """One call. `target` is a dotted path, or `.name` for a method of the first argument."""

    name: str
    target: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    location: Location | None = field(default=None, repr=False, compare=False)
    dynamic_dims: tuple[int, ...] = field(default=(), repr=False, compare=False)
    holds_many: bool = field(default=False, repr=False, compare=False)  # it is known to return several tensors

    @cached_property
    def op(self) -> str:
        """Return the bare name: `add` for `torch.add`, `.add` and `torch.ops.aten.add.Tensor`."""
        parts = self.target.split(".")
        return parts[3] if parts[:2] == ["torch", "ops"] else parts[-1]

    @property
    def commonness(self) -> int:
        """Sorts first the ops that say most about a failure: softmax before matmul, and that before a view."""
        return 3 if self.op in _MOVES else 2 if self.op in BINARY and self.op != "matmul" else int(self.op in _PRODUCTS)

    @property
    def is_collective(self) -> bool:
        """Tell whether its result may be read only through a wait."""
        return self.target.startswith("torch.ops._c10d_functional") and self.op not in (*WAITS, "_wrap_tensor_autograd")

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return names_in((self.args, self.kwargs))

    @cached_property
    def subgraphs(self) -> tuple[Graph, ...]:
        return tuple(leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Graph))

    def map_args(self, change: Callable[[Any], Any]) -> Node:
        return replace(self, args=map_leaves(self.args, change), kwargs=map_leaves(self.kwargs, change))

    def rewired(self, replacements: dict[str, Any]) -> Node:
        if not any(name in replacements for name in self.operands):
            return self
        return replace(self, args=substitute(self.args, replacements), kwargs=substitute(self.kwargs, replacements))


@dataclass(frozen=True)
class Graph:
    """A list of nodes with its inputs and outputs.

    `outputs` is a flat tuple at the top level, and any nesting in a subgraph.
    """

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: Any

    @cached_property
    def ops(self) -> int:
        return sum(1 for _ in self.all_nodes())

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def used(self) -> frozenset[str]:
        return frozenset(name for node in self.nodes for name in node.operands).union(names_in(self.outputs))

    @cached_property
    def waits(self) -> dict[str, set[str]]:
        """Return for each collective the nodes that wait for it, with those that unpack its results on the way."""
        owners: dict[str, str] = {}
        found: dict[str, set[str]] = {}
        for node in self.nodes:
            sources = [owners[name] for name in node.operands if name in owners]
            if node.is_collective:
                owners[node.name], found[node.name] = node.name, set()
            elif node.op == "getitem" and sources:
                owners[node.name] = sources[0]
                found[sources[0]].add(node.name)
            elif node.op in WAITS:
                for owner in sources:
                    found[owner].add(node.name)
        return found

    @property
    def has_a_race(self) -> bool:
        """Tell whether nothing waits for one of its collectives."""
        return any(all(self.by_name[name].op not in WAITS for name in names) for names in self.waits.values())

    @cached_property
    def has_foreign_ops(self) -> bool:
        """Tell whether it calls a custom op, or a function that is neither torch's nor Python's."""
        return any(_is_foreign(node.target) for node in self.all_nodes())

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()

    def all_graphs(self) -> Iterator[Graph]:
        yield self
        for node in self.all_nodes():
            yield from node.subgraphs

    def map_nodes(self, change: Callable[[Node], Node]) -> Graph:
        """Change every node, those of subgraphs first."""

        def descend(leaf: Any) -> Any:
            return leaf.map_nodes(change) if isinstance(leaf, Graph) else leaf

        return replace(self, nodes=tuple(change(n.map_args(descend) if n.subgraphs else n) for n in self.nodes))

    def with_node(self, changed: Node) -> Graph:
        return replace(self, nodes=tuple(changed if node.name == changed.name else node for node in self.nodes))

    def ancestors(self, names: set[str]) -> set[str]:
        """Return these values and all that they are computed from."""
        found = set(names)
        for node in reversed(self.nodes):
            if node.name in found:
                found.update(node.operands)
        return found

    def descendants(self, names: set[str]) -> set[str]:
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.operands):
                found.add(node.name)
        return found


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)(map_leaves(item, change) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves((value.start, value.stop, value.step), change))
    if isinstance(value, Build):
        return type(value)(value.callee, map_leaves(value.args, change), map_leaves(value.kwargs, change))
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def names_in(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(leaf.name for leaf in leaves(value) if isinstance(leaf, Ref)))


def substitute(value: Any, replacements: dict[str, Any]) -> Any:
    return map_leaves(value, lambda leaf: replacements.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)


class Namer:
    """Hands out names that are not yet taken: `x`, `x_1`, `x_2`."""

    def __init__(self, taken: Any = ()) -> None:
        self.taken = set(taken)
        self._next: dict[str, int] = {}

    def fresh(self, base: str) -> str:
        name = base
        while name in self.taken:
            self._next[base] = self._next.get(base, 0) + 1
            name = f"{base}_{self._next[base]}"
        self.taken.add(name)
        return name


def inlined(body: Graph, args: Any, namer: Namer) -> tuple[list[Node], Any]:
    """Return the nodes of a subgraph under new names, and the values that replace its result."""
    inner = dict(zip(body.inputs, args, strict=True))
    inner.update({node.name: Ref(namer.fresh(node.name)) for node in body.nodes})
    nodes = [replace(node.rewired(inner), name=inner[node.name].name) for node in body.nodes]
    return nodes, substitute(body.outputs, inner)


def renamed_inputs(graph: Graph, wanted: dict[str, str]) -> Graph:
    namer = Namer([*graph.inputs, *graph.by_name])
    refs = {old: Ref(namer.fresh(new)) for old, new in wanted.items()}
    inputs = tuple(refs.get(name, Ref(name)).name for name in graph.inputs)
    return Graph(inputs, tuple(node.rewired(refs) for node in graph.nodes), substitute(graph.outputs, refs))


def plain_name(name: str) -> str:
    """Return a short name for one of Dynamo's: `fc_weight` for l_self_modules_head_modules_fc_parameters_weight_."""
    _, *path = parts = re.split(r"_+(?:parameters|buffers|modules)_", re.sub(r"_+\d*$", "", name))
    name = last_of_path(path, 2) if path else re.sub(r"^[lg]_(self_)?", "", parts[0]).strip("_")
    return name if name.isidentifier() else "x"


def last_of_path(path: list[str], count: int) -> str:
    """Join the last parts of a module path. An index says little without the name of its list."""
    while count < len(path) and path[-count].isdigit():
        count += 1
    name = re.sub(r"\W", "_", "_".join(path[-count:]), flags=re.ASCII)
    return f"layer_{name}" if name[:1].isdigit() else name


def name_of_value(node: Node) -> str:
    """Return what to call a node's value once it is an input: the user's variable, or else after what made it."""
    name = re.sub(r"(_\d+)+$", "", node.name)
    if name not in (node.op, f"{node.op}_default", "input", "output", "result"):  # Dynamo names it after a variable
        return name
    module = node.location and node.location.module
    return f"{last_of_path(module.split('.'), 1) if module else node.op.strip('_')}_out"


def _is_foreign(target: str) -> bool:
    if target.startswith("torch.ops."):
        return target.split(".")[2] not in ("aten", "prims", "higher_order", "_c10d_functional")
    return not target.startswith((".", "torch.", "operator.", "math.")) and target not in vars(builtins)

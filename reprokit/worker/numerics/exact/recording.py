"""Record what Inductor makes of each graph, step by step, and what its kernels write in the first call."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from reprokit import compat
from reprokit.compat.compilation import POST_GRAD, Run
from reprokit.compat.generated import Buffers
from reprokit.model.observation import RngState
from reprokit.recorder.values.observe import rng_state
from reprokit.recorder.values.snapshot import LARGE_TENSOR, storage_of, unsupported_kind
from reprokit.recorder.values.subclasses import is_traceable
from reprokit.worker.memory import Shelf, taken_down
from reprokit.worker.numerics.exact import taps
from reprokit.worker.numerics.exact.frozen import FrozenGraph, Node
from reprokit.worker.numerics.exact.launches import Choice, choose
from reprokit.worker.numerics.float64 import WIDER

NO_NODE = "it holds no op's result, or cpp_wrapper hides it"
OVERWRITTEN = "it is overwritten within one kernel call, or inside a CUDA graph"
REPEATED = "the same code is compared on the same shapes elsewhere"


@dataclass(frozen=True)
class Match:
    pattern: str
    place: str
    nodes: list[Node]


@dataclass
class Phase:
    """A graph before some passes, and after each one that changed it."""

    name: str
    steps: list[tuple[str, FrozenGraph]]

    def add(self, name: str, graph: FrozenGraph) -> None:
        if not (self.steps and self.steps[-1][1].is_same(graph)):
            self.steps.append((name, graph))


@dataclass
class LoweredGraph:
    """A forward or backward graph that Inductor generates kernels for."""

    passes: Phase
    buffers: dict[str, Node | None] = field(default_factory=dict)
    kernels: dict[Node, str] = field(default_factory=dict)  # which one writes each node
    compiled: Any = None

    @property
    def graph(self) -> FrozenGraph:
        return self.passes.steps[-1][1]

    @property
    def runnable_graph(self) -> FrozenGraph:
        """Return the last one that takes tensors throughout."""
        is_ir = compat.compilation.is_lowering_pattern
        return next(g for _, g in reversed(self.passes.steps) if not any(is_ir(op.target) for op in g.ops))

    @property
    def mutated(self) -> set[int]:
        """Return the positions of the inputs that it changes."""
        written = {at for at, node in enumerate(self.graph.inputs) if node in self.graph.writers}
        return (
            compat.compilation.mutated_inputs(self.compiled) if compat.compilation.source_of(self.compiled) else written
        )

    @property
    def phase(self) -> str:
        return "backward" if compat.compilation.is_backward(self.compiled) else "forward"


@dataclass
class KernelRun:
    lowered: LoweredGraph
    choice: Choice
    inputs: dict[Node, Any]  # that a comparison needs, but for those on the shelf
    shelved: dict[Node, torch.Tensor] = field(default_factory=dict)  # activations, which the kernels may write over
    written: dict[Node, torch.Tensor] = field(default_factory=dict)  # on the shelf too
    left_out: Counter[str] = field(default_factory=Counter)

    def input(self, node: Node) -> Any:
        return self.on_its_device(node, self.shelved) if node in self.shelved else self.inputs.get(node)

    @staticmethod
    def on_its_device(node: Node, shelved: dict[Node, torch.Tensor]) -> torch.Tensor:
        return taken_down(shelved[node], compat.graphs.example_value(node).device)


@dataclass
class GraphRun:
    """The first call of what a backend made of one of Dynamo's graphs."""

    graph: FrozenGraph
    phases: list[Phase]  # but for the post-grad passes
    function: Callable[..., Any]
    inputs: list[Any]  # the arguments, and then the attributes
    attributes: list[torch.Tensor]  # tensors with a static address, which are no arguments
    mutated: set[int]
    rng: RngState
    grad_enabled: bool
    lowered: list[LoweredGraph] = field(default_factory=list)  # those that the call ran

    @property
    def has_backward(self) -> bool:
        return any(lowered.phase == "backward" for lowered in self.lowered)


def copies(values: Sequence[Any], mutated: Callable[[int], bool], widen: bool = False) -> list[Any]:
    """Copy tensors with their layout and what they share. Large ones that stay as they are, as weights do, are not."""
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    objects: dict[int, torch.Tensor] = {}

    def is_shared(position: int, tensor: torch.Tensor) -> bool:
        differentiated = widen and tensor.requires_grad
        return tensor.nbytes >= LARGE_TENSOR and not (mutated(position) or differentiated or tensor.storage_offset())

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        key = compat.tensors.storage_id(tensor), tensor.dtype
        if key not in storages:
            dtype = WIDER.get(tensor.dtype, tensor.dtype) if widen else tensor.dtype
            storages[key] = storage_of(tensor).to(dtype, copy=True)
        flat = storages[key]
        view = flat.new_empty(0).set_(flat.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return (view.conj() if tensor.is_conj() else view).requires_grad_(tensor.requires_grad)

    result = []
    with torch.inference_mode(False), torch.no_grad():
        for position, value in enumerate(values):
            if isinstance(value, torch.Tensor) and not unsupported_kind(value):
                if id(value) not in objects:
                    shared = is_shared(position, value)
                    objects[id(value)] = value.detach().requires_grad_(value.requires_grad) if shared else copy(value)
                value = objects[id(value)]
            result.append(value)
    return result


class Recording:
    def __init__(
        self, with_kernels: bool = True, free_gpu_bytes: int = 0, on_tapping: Callable[[], None] = lambda: None
    ) -> None:
        self._on_tapping = on_tapping
        self.with_kernels, self.free_gpu_bytes = with_kernels, free_gpu_bytes
        self.graph_runs: list[GraphRun] = []
        self.kernel_runs: list[KernelRun] = []
        self.patterns: dict[Node, Match] = {}  # by each node that one has matched
        self.error: Exception | None = None
        self.has_subclasses = False  # below AOTAutograd such a graph has other inputs, so only its kernels are compared
        self._by_graph: dict[Any, LoweredGraph] = {}
        self._by_key: dict[str, LoweredGraph] = {}
        self._has_run: set[str] = set()
        self._phases: list[Phase] = []  # of the graph that the backend has now
        self._open: tuple[Phase, Any] | None = None
        self._shelf = Shelf()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            compat.watching.backend_calls(self._around_backend),
            compat.compilation.passes(self._around_phase, self._around_pass),
            compat.compilation.applied_patterns(self._on_match),
            compat.generated.builds(self._on_built),
            compat.compilation.compiled_graph_calls(self._around_kernels),
        ):
            yield

    def lowered(self, compiled: Any) -> LoweredGraph:
        return self._by_key[compat.compilation.key_of(compiled)]

    def take(self) -> tuple[list[GraphRun], list[KernelRun]]:
        """Hand over the runs since the last time."""
        runs, self.graph_runs, self.kernel_runs = (self.graph_runs, self.kernel_runs), [], []
        self._shelf = Shelf()
        return runs

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Keep an error in here from passing for the compiler's."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def _around_backend(self, call_backend: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        phases = self._phases = []
        with self._own_work():
            graph = FrozenGraph.of(args[1])
            held = [op for op in graph.ops if op.kind == "get_attr" and isinstance(op.target, torch.Tensor)]
            sources, attributes = [*graph.inputs, *(op.node for op in held)], [op.target for op in held]
            mutated = {at for at, node in enumerate(sources) if compat.compilation.was_mutated_while_tracing(node)}
        function, is_first = call_backend(*args, **kwargs), True
        if not phases:  # Inductor has not seen it
            return function
        function = compat.watching.ready_to_call(function)

        @functools.wraps(function, updated=())
        def recorded(*inputs: Any) -> Any:
            nonlocal is_first
            if is_first and any(map(is_traceable, inputs)):
                is_first = False
                self.has_subclasses = True
            if is_first:
                with self._own_work():
                    is_first, kept = False, copies([*inputs, *attributes], mutated.__contains__)
                    run = GraphRun(
                        graph, phases, function, kept, attributes, mutated, rng_state(), torch.is_grad_enabled()
                    )
                    self.graph_runs.append(run)
            return function(*inputs)

        return recorded

    def _around_phase(self, name: str, module: Any, run: Run) -> Any:
        if self._open:  # a subgraph's
            return run()
        phase = Phase(name, [])
        self._open = phase, module
        try:
            self._add_step(name)
            result = run()
            self._open = phase, result or module
            self._add_step(name)
        finally:
            self._open = None
        if name == POST_GRAD:
            self._by_graph[module.graph] = LoweredGraph(phase)
        else:
            self._phases.append(phase)
        return result

    def _around_pass(self, name: str, run: Run) -> Any:
        self._add_step(None)
        result = run()
        self._add_step(name)
        return result

    def _on_match(self, name: str, place: str, nodes: list[Node]) -> None:
        self.patterns.update(dict.fromkeys(nodes, Match(name, place, nodes)))

    def _add_step(self, name: str | None) -> None:
        """Note the graph if it has changed. What no named pass has done goes by the name of the phase."""
        if self._open:
            phase, module = self._open
            with self._own_work():
                phase.add(name or phase.name, FrozenGraph.of(module))

    def _on_built(self, compiled: Any, lowering: Any) -> None:
        if lowering.graph in self._by_graph:
            with self._own_work():
                self.on_code(compiled, lowering.graph, compat.generated.buffers_of(lowering))

    def on_code(self, compiled: Any, graph: Any, buffers: Buffers) -> None:
        """Watch the code for a graph, whether it was generated here or in the program."""
        if lowered := self._by_graph.get(graph):
            with self._own_work():
                nodes, compilation = list(graph.nodes), compat.compilation
                known = {name: nodes[at] for name, at in buffers.items() if at is not None}
                known = {name: node for name, node in known.items() if node in lowered.graph.by_node}
                source = compilation.source_of(compiled)
                kernels = taps.install(source, compilation.globals_of(compiled), known) if known else {}
                lowered.compiled, lowered.buffers = compiled, {name: known.get(name) for name in buffers}
                lowered.kernels = {node: kernels[name] for name, node in known.items() if name in kernels}
                self._by_key[compilation.key_of(compiled)] = lowered

    def _around_kernels(self, run: Run, compiled: Any, inputs: list[Any]) -> Any:
        started = None
        with self._own_work():
            started = self._start(compiled, inputs)
        if started is None:
            return run()
        kernel_run, mutated = started
        self._on_tapping()
        with taps.received(functools.partial(self._receive, kernel_run)):
            outputs = run()
        with self._own_work():
            self._keep_results(kernel_run, outputs, mutated)
            self.kernel_runs.append(kernel_run)
        return outputs

    def _start(self, compiled: Any, inputs: list[Any]) -> tuple[KernelRun, dict[Node, torch.Tensor]] | None:
        """Begin to record a compiled graph's first call. Also returns the inputs that it changes, by their writer."""
        key = compat.compilation.key_of(compiled)
        if key in self._has_run or key not in self._by_key:
            return None
        self._has_run.add(key)
        lowered = self._by_key[key]
        for graph_run in self.graph_runs[-1:]:
            graph_run.lowered.append(lowered)
        if not self.with_kernels:
            return None
        mutated = lowered.mutated
        # A backward graph may write over the activations that it is given.
        reused = {at for at, node in enumerate(lowered.graph.inputs) if not node.name.startswith("primals")}
        reused = reused - mutated if lowered.phase == "backward" else set()
        graph, sources = lowered.graph, taps.kernel_sources(compat.compilation.source_of(compiled))
        written = {writer: inputs[at] for at in mutated if (writer := _last_writer(graph, graph.inputs[at]))}
        known = {*lowered.kernels, *_results(graph).values(), *written}
        choice = choose(graph, known, {node: sources.get(name, name) for node, name in lowered.kernels.items()})
        repeated = len(known) - sum(map(len, choice.compared))
        needed = {at: node for at, node in enumerate(graph.inputs) if not repeated or node in choice.needed}
        shelved = {
            needed.pop(at): self._shelf.put(inputs[at]) for at in reused & needed.keys() if _is_large(inputs[at])
        }
        kept = copies(
            [value if at in needed else None for at, value in enumerate(inputs)], (mutated | reused).__contains__
        )
        given = {node: kept[at] for at, node in needed.items()}
        untapped = Counter(
            NO_NODE if node is None else OVERWRITTEN for node in lowered.buffers.values() if node not in known
        )
        return KernelRun(lowered, choice, given, shelved, left_out=untapped + Counter({REPEATED: repeated})), written

    def _receive(self, run: KernelRun, name: str, value: Any) -> None:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not is_capturing and (node := run.lowered.buffers.get(name)):
            with self._own_work():
                self._keep(run, node, value)

    def _keep_results(self, run: KernelRun, outputs: Any, mutated: dict[Node, torch.Tensor]) -> None:
        results = {node: outputs[at] for at, node in _results(run.lowered.graph).items() if node not in run.written}
        for node, value in (results | mutated).items():
            self._keep(run, node, value)

    def _keep(self, run: KernelRun, node: Node, value: Any) -> None:
        if node not in run.choice.needed or not isinstance(value, torch.Tensor) or unsupported_kind(value):
            return
        run.written[node] = self._shelf.put(value)


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not unsupported_kind(value) and value.nbytes >= LARGE_TENSOR


def _results(graph: FrozenGraph) -> dict[int, Node]:
    """Return the outputs that are tensors which the graph computes and then leaves alone, by their position."""

    def is_final(node: Node) -> bool:
        return all(graph.position[op] <= graph.position[node] for op in graph.writers.get(graph.owner[node], ()))

    nodes = ((at, node) for at, node in enumerate(graph.ops[-1].args[0]) if isinstance(node, torch.fx.Node))
    computed = ((at, node) for at, node in nodes if graph.owner[node].op != "placeholder" and is_final(node))
    return {at: node for at, node in computed if isinstance(compat.graphs.example_value(node), torch.Tensor)}


def _last_writer(graph: FrozenGraph, node: Node) -> Node | None:
    """Return the op whose result is all that a changed input holds in the end, if there is one."""
    writers = graph.writers.get(node, [])
    return writers[-1] if writers and graph.by_node[writers[-1]].args[:1] == (node,) else None

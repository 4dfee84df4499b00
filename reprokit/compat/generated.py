"""Inductor's generated code: take it from the process that made it, and run it in another without lowering again."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from reprokit.compat.compilation import InterpretedGraph, is_lowering_pattern
from reprokit.compat.fakes import size_hint
from reprokit.compat.patching import find, replacement

Buffers = dict[str, int | None]  # each with the position of the node whose value it holds, if it holds one
OnCode = Callable[[Any, Any, Buffers], None]  # gets a compiled graph, the FX graph that it is for, and its buffers

_COMPILED = "torch._inductor.output_code.CompiledFxGraph"
_MOST_CONSTANT_BYTES = 2**24
# Live objects, and texts that only logs need. The runner must not be shared: a compiled graph empties it when it dies.
_STAYS = ("compiled_fn_runner", "fx_kwargs", "runnable_graph_str", "inductor_post_grad_graph_str", "_original_gm")


@dataclass(frozen=True)
class _Packed:
    compiled: Any
    buffers: Buffers
    symbols: list[str]
    guards: str | None  # what lowering has assumed of the sizes


def builds(on_built: Callable[[Any, Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Call back with each compiled graph that Inductor builds, and the lowering that it comes from."""

    def building(init: Callable[..., None]) -> Callable[..., None]:
        def build(compiled: Any, call: Any, lowering: Any, *args: Any, **kwargs: Any) -> None:
            init(compiled, call, lowering, *args, **kwargs)
            on_built(compiled, lowering)

        return build

    return replacement(f"{_COMPILED}.__init__", building)


def compilation_of(compiled: Any) -> object:
    """Return a value that a forward graph shares with its backward graph."""
    return compiled.fx_kwargs.get("graph_id")


def as_text(compiled: Any) -> str:
    """Return its graph and its code, without the comments, which differ from one compilation to the next."""
    lines = f"{compiled.inductor_post_grad_graph_str}\n{compiled.source_code}".splitlines()
    return "\n".join(line for line in lines if line.strip() and not line.lstrip().startswith("# "))


def buffers_of(lowering: Any) -> Buffers:
    position = {node: at for at, node in enumerate(lowering.graph.nodes)}
    in_python = not (lowering.cpp_wrapper or getattr(lowering, "fx_wrapper", False))
    # A kernel skips the store of a value that only it reads, also where that would have been in place.
    unstored = {*lowering.removed_buffers, *lowering.inplaced_to_remove}
    return {
        name: position.get(held.node.get_origin_node()) if in_python and name not in lowering.mutated_buffers else None
        for name, held in lowering.scheduler.name_to_buf.items()
        if name not in unstored and held.node.has_tensor_output()
    }


def pack(compiled: Any, lowering: Any) -> tuple[str, bytes] | None:
    """Return the signature of the graph and the code for it, as torch's own cache would store it, if that can be."""
    held = sum(constant.numel() * constant.element_size() for constant in compiled.constants.values())
    if compiled.frozen_param_names or compiled.torchbind_constants or held > _MOST_CONSTANT_BYTES:
        return None
    twin = object.__new__(type(compiled))
    vars(twin).update({**vars(compiled), **dict.fromkeys(_STAYS)})
    twin.prepare_for_serialization()
    guards = None
    if sizes := _backed_sizes(lowering.example_inputs):
        shape_env = sizes[0].node.shape_env
        guards = shape_env.produce_guards_expression(placeholders=sizes, guards=shape_env.get_pruned_guards(sizes))
    try:
        packed = pickle.dumps(_Packed(twin, buffers_of(lowering), _symbols(lowering.graph), guards))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):  # such as an MKL-DNN constant
        return None
    return _signature(lowering.graph), packed


class _NeedsNoLowering(BaseException):
    """Not an Exception, so that the compiler does not wrap it."""


@contextlib.contextmanager
def _instead_of_lowering(other_way: Callable[[Any, Any, Any, Any], Any]) -> Iterator[None]:
    """After the passes, ask `other_way(module, example inputs, inputs to check, settings)`.

    It returns a function that makes the compiled graph, or None to have the graph lowered.
    """
    compiling: list[tuple[Any, Any, Any]] = []

    def lowering(init: Callable[..., None]) -> Callable[..., None]:
        def lower(self: Any, module: Any, example_inputs: Any = None, *args: Any, **kwargs: Any) -> None:
            is_whole = compiling and module is compiling[-1][0]
            if is_whole and (make := other_way(module, example_inputs, *compiling[-1][1:])):
                raise _NeedsNoLowering(make)
            init(self, module, example_inputs, *args, **kwargs)

        return lower

    def generating(generate: Callable[..., Any]) -> Callable[..., Any]:
        def take_or_generate(self: Any, module: Any, example_inputs: Any, inputs_to_check: Any, settings: Any) -> Any:
            compiling.append((module, inputs_to_check, settings))
            try:
                return generate(self, module, example_inputs, inputs_to_check, settings)
            except _NeedsNoLowering as found:
                make = found.args[0]
            finally:
                compiling.pop()
            find("torch._inductor.utils.BoxedBool").disable(settings["cudagraphs"])
            return make()

        return take_or_generate

    with (
        replacement("torch._inductor.graph.GraphLowering.__init__", lowering),
        replacement("torch._inductor.compile_fx._InProcessFxCompile.codegen_and_compile", generating),
    ):
        yield


def without_kernels(on_made: OnCode) -> contextlib.AbstractContextManager[None]:
    """Run the graphs that the passes leave op by op, and generate no code unless one holds Inductor's IR."""

    def interpreted(module: Any, example_inputs: Any, inputs_to_check: Any, settings: Any) -> Any:
        def make() -> InterpretedGraph:
            on_made(made := InterpretedGraph(module, settings), module.graph, {})
            return made

        return None if any(is_lowering_pattern(node.target) for node in module.graph.nodes) else make

    return _instead_of_lowering(interpreted)


@contextlib.contextmanager
def in_place_of_lowering(code: Mapping[str, bytes], on_loaded: OnCode) -> Iterator[None]:
    """Where the passes arrive at a graph whose signature is in `code`, load that code. CUDA graphs are left off."""

    def loading(module: Any, example_inputs: Any, inputs_to_check: Any, settings: Any) -> Any:
        if not (data := code.get(_signature(module.graph))):
            return None
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            packed = pickle.loads(data)

        def load() -> Any:
            compiled = _loaded(packed, module.graph, inputs_to_check, settings)
            on_loaded(compiled, module.graph, packed.buffers)
            return compiled

        sizes = _backed_sizes(example_inputs)
        holds = not packed.guards or sizes[0].node.shape_env.evaluate_guards_expression(packed.guards, sizes)
        return load if holds else None

    def tracing(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_with_inputs_in_order(translator: Any) -> Any:
            # Dynamo lists inputs as it first uses them. The parameters have the order of the program's graph.
            for variable in list(translator.symbolic_locals.values()):
                variable.realize()
            return run(translator)

        return run_with_inputs_in_order

    with (
        replacement("torch._dynamo.symbolic_convert.InstructionTranslator.run", tracing),
        _instead_of_lowering(loading),
    ):
        yield


def _loaded(packed: _Packed, graph: Any, inputs_to_check: Any, settings: Any) -> Any:
    compiled, names = packed.compiled, dict(zip(packed.symbols, _symbols(graph), strict=True))

    def renamed(stride: str) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), stride)

    compiled.output_strides = [each and tuple(map(renamed, each)) for each in compiled.output_strides]
    compiled.fx_kwargs, compiled.inputs_to_check = settings, inputs_to_check
    compiled.after_deserialization(find(f"{_COMPILED}Constants")())
    return compiled


def _backed_sizes(inputs: Any) -> list[Any]:
    return [value for value in inputs or () if isinstance(value, torch.SymInt) and value.node.has_hint()]


def _sizes_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [*value.shape, *value.stride(), value.storage_offset()] if value.layout == torch.strided else []
    return [value] if isinstance(value, torch.SymInt) else []


def _symbols(graph: Any) -> list[str]:
    """In the order of the inputs. Their names depend on what the traced code calls its variables."""
    sizes = (size for node in graph.find_nodes(op="placeholder") for size in _sizes_in(node.meta.get("val")))
    return list(dict.fromkeys(str(size) for size in sizes if str(size).isidentifier()))


def _signature(graph: Any) -> str:
    """Return a digest that is equal for two graphs for which the same code can be generated, whatever their names."""
    position = {node: at for at, node in enumerate(graph.nodes)}

    def operand(value: Any) -> object:
        if isinstance(value, torch.device):  # a case spells the first GPU without its index
            return value.type, value.index or 0
        return f"%{position[value]}" if isinstance(value, torch.fx.Node) else value

    def described(node: Any) -> object:
        if node.op.startswith("call") or node.op == "output":
            target = str(node.target) if hasattr(node.target, "namespace") else getattr(node.target, "__name__", "")
            return target, map_aggregate((node.args, node.kwargs), operand)
        value = getattr(graph.owning_module, node.target, None) if node.op == "get_attr" else node.meta.get("val")
        if isinstance(value, torch.fx.GraphModule):
            return _signature(value.graph)
        sizes = [(str(size).isdecimal(), size_hint(size)) for size in _sizes_in(value)]
        return node.op, getattr(value, "dtype", None), getattr(value, "device", None), sizes

    return hashlib.sha1(repr([len(_symbols(graph)), *map(described, graph.nodes)]).encode()).hexdigest()

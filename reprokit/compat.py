"""Every private torch API that reprokit uses, so that a torch upgrade touches one file."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import logging
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from reprokit.store import key_of, write_atomically

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only"]

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
CONFIG_MODULES = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.fx.experimental._config",
    "torch.compiler.config",
)
TORCH_NAMESPACES = frozenset(
    """aten prims prim higher_order inductor quantized _quantized quantized_decomposed mkldnn mkl onednn profiler
    rngprims _c10d_functional c10d""".split()  # noqa: SIM905
)
DATA_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
NO_FAKE_KERNEL = fake_tensor.UnsupportedOperatorException  # Dynamo runs such an op outside its graphs
# Exceptions, by name, that speak of the machine and not of the program.
SETUP_ERRORS = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton", "InvalidBackend", "OutOfMemoryError")


# Operators and tensors


def operator_path(func: Any) -> str | None:
    if isinstance(func, HigherOrderOperator):
        return f"torch.ops.higher_order.{func.name()}"
    return f"torch.ops.{func}" if isinstance(func, (OpOverload, OpOverloadPacket)) else None


def is_higher_order(func: Any) -> bool:
    return isinstance(func, HigherOrderOperator)


@functools.cache
def dispatched_names(namespace: str) -> frozenset[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.partition(".")[0] for owner, _, name in names if owner == namespace)


def is_dispatched(namespace: str, name: str) -> bool:
    return name in dispatched_names(namespace)


def block_mask_length() -> int:
    """How many entries flex_attention's operator expects for its mask."""
    from torch.nn.attention.flex_attention import BlockMask

    blocks = torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    return len(BlockMask.from_kv_blocks(blocks[0], blocks).as_tuple())


def skip_rank_check(layer: torch.nn.Module) -> None:
    """Norm layers branch on their input's rank, which symbolic tracing does not know."""
    layer._check_input_dim = lambda input: None


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return {**defaults, **{argument.name: value for argument, value in zip(schema, args, strict=False)}, **kwargs}


def mutates_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def written_positions(op: Any) -> set[int]:
    """Batch norms update their running statistics, whatever their schema says."""
    arguments = enumerate(op._schema.arguments)
    return {i for i, a in arguments if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")}


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises with each in-place change. Inference tensors keep none."""
    return 0 if tensor.is_inference() else int(tensor._version)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is a wrapper that only means something inside vmap, grad or jvp."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def inside_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0


def inside_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def mode_state() -> tuple[Any, ...]:
    """The switches that a graph can turn, and that a valid one turns back."""
    return (
        inside_transform(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch._C._is_fwd_grad_enabled(),
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
        torch._C._functorch.get_inplace_requires_grad_allowed(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run reprokit's own tensor code unseen by any mode."""
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        yield


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def tf32_allowed(cudnn: bool) -> bool:
    owner = torch.backends.cudnn.conv if cudnn else torch.backends.cuda.matmul
    return bool(owner.fp32_precision == "tf32")


def next_autograd_node() -> int:
    return int(torch.autograd._get_sequence_nr())


def running_autograd_node() -> int:
    node = torch._C._current_autograd_node()
    return int(node._sequence_nr()) if node else -1


def is_custom_operator(func: Any) -> bool:
    return isinstance(func, (OpOverload, OpOverloadPacket)) and str(func).partition(".")[0] not in TORCH_NAMESPACES


def name_of_operator(func: Any) -> str:
    """mylib.scale, for the operator and for what torch.library.custom_op returns."""
    op = getattr(func, "_opoverload", func)
    return str(op).removesuffix(".default") if operator_path(op) else str(getattr(func, "__name__", func))


def operator_database() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def _overloads(op: Any) -> list[Any]:
    return [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]


def files_that_register(namespace: str, name: str) -> set[str]:
    """Where a custom op, its kernels and its fake were registered, as far as torch has noted that."""
    files = set()
    for op in _overloads(getattr(getattr(torch.ops, namespace), name)):
        files.update(re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(op.name())))
        if fake := torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel:
            files.add(fake.source.rpartition(":")[0])
        if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
            files.add(getattr(inspect.getmodule(definition._init_fn), "__file__", ""))
    plumbing = (TORCH_FOLDER + "library.py", TORCH_FOLDER + "_library" + os.sep)
    return {file for file in files if file and not file.startswith(plumbing)}


def is_composite_custom_operator(func: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return is_custom_operator(func) and any(op.has_kernel_for_dispatch_key(key) for op in _overloads(func))


def read_only_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, those that no overload declares to be written, and that share no memory with one that is."""
    overloads = _overloads(func)
    given = [{**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs} for op in overloads]
    written = [
        values.get(argument.name)
        for op, values in zip(overloads, given, strict=True)
        for argument in op._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    storages = {storage_id(leaf) for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)}
    return {
        name: value
        for name, value in given[0].items()
        if storages.isdisjoint(storage_id(leaf) for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    }


def is_collective(target: str) -> bool:
    return bool(re.match(r"torch\.(ops\.(_?c10d\w*|_dtensor|symm_mem)|distributed)\.", target))


def fake_process_group_backend() -> str:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    return "fake"


# Fake tensors


def fake_mode(fallback: bool = True, shape_env: bool = False) -> Any:
    symbols = ShapeEnv() if shape_env else None
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=fallback, shape_env=symbols)
    # Its cache is shared by all modes, and would answer for a fallback kernel that is not allowed now.
    mode.cache_enabled = False
    return mode


def to_fakes(mode: Any, values: Any, symbolic: bool = False) -> Any:
    stand_ins: dict[int, torch.Tensor] = {}

    def convert(tensor: torch.Tensor) -> Any:
        # from_tensor replays a view from its base, and gets that wrong or raises where their dtypes differ.
        if tensor._base is not None and tensor._base.dtype != tensor.dtype:
            tensor = stand_ins.setdefault(id(tensor), _without_base(tensor))
        return mode.from_tensor(tensor, static_shapes=not symbolic or isinstance(tensor, torch.nn.Parameter))

    return tree_map_only(torch.Tensor, convert, values)


def _without_base(view: torch.Tensor) -> torch.Tensor:
    """The same memory, layout and requires_grad. It is no leaf, so that it can be written to."""

    class Unlinked(torch.autograd.Function):
        forward = staticmethod(lambda context, anchor: view.data)

    with torch.enable_grad():
        return Unlinked.apply(torch.empty(0, requires_grad=True)) if view.requires_grad else view.data


def schema_check() -> Any:
    from torch._subclasses.schema_check_mode import SchemaCheckMode

    return SchemaCheckMode()


def known_size(size: Any) -> int | None:
    """The value that a size has for these inputs, without a guard on it. None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


def original_symbol(size: Any) -> Any:
    """The expression behind a symbolic size, even if the size has been specialised since."""
    return size.node._expr if isinstance(size, torch.SymInt) else None


def has_unbacked_sizes(mode: Any) -> bool:
    return mode.shape_env is not None and bool(mode.shape_env.pending_fresh_unbacked_symbols)


@contextlib.contextmanager
def checks_noted(mode: Any, deliberate: set[int]) -> Iterator[None]:
    """Adds the positions of the guards that torch._check makes, which are meant."""
    check = SymNode.expect_true

    def noted(*args: Any, **kwargs: Any) -> Any:
        first = len(mode.shape_env.guards)
        try:
            return check(*args, **kwargs)
        finally:
            deliberate.update(range(first, len(mode.shape_env.guards)))

    with mock.patch.object(SymNode, "expect_true", noted) if mode.shape_env is not None else contextlib.nullcontext():
        yield


def guards_of(mode: Any, without: set[int]) -> list[Any]:
    guards = mode.shape_env.guards if mode.shape_env is not None else []
    return [guard.expr for position, guard in enumerate(guards) if position not in without]


# Configuration


def config_values() -> dict[str, Any]:
    """Every setting of the config modules that are loaded, by its dotted name."""
    values = {}
    for name in CONFIG_MODULES:
        module = sys.modules.get(name)
        for key, entry in getattr(module, "_config", {}).items():
            if not (entry.alias or entry.hide or getattr(entry, "deprecated", False)):
                value = getattr(module, key)
                values[f"{name}.{key}"] = copy.copy(value) if isinstance(value, (list, dict, set)) else value
    return values


def _config_entry(path: str) -> tuple[Any, str]:
    module = next((name for name in CONFIG_MODULES if path.startswith(f"{name}.")), "")
    return sys.modules.get(module), path.removeprefix(f"{module}.")


def has_config(path: str) -> bool:
    module, key = _config_entry(path)
    return key in getattr(module, "_config", {})


def config_value(path: str) -> Any:
    return getattr(*_config_entry(path))


def arguments_of_repro(load_args: Callable[[Any], None], save_dir: str) -> list[Any]:
    """Run the `load_args` of a generated repro."""
    from torch._dynamo.debug_utils import InputReader

    reader = InputReader(save_dir)
    load_args(reader)
    return list(reader.args)


def import_compiler() -> None:
    for name in (*CONFIG_MODULES, "torch._dynamo.testing", "torch._inductor.compile_fx", "torch.export._trace"):
        importlib.import_module(name)


def errors_surfaced() -> Any:
    return torch._dynamo.config.patch(suppress_errors=False)


def load_compiler() -> None:
    import_compiler()
    # Dynamo flushes the CPU's caches to time its guards for a log, which costs more than a small compilation.
    torch._dynamo.guards.profile_guard_manager = lambda *args: 0.0


def reset_compiler() -> None:
    torch.compiler.reset()
    # These would replay an earlier compilation, and hide its failures and hooks.
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    torch._dynamo.config.suppress_errors = False


def set_compile_threads(threads: int) -> None:
    torch._inductor.config.compile_threads = threads


def surface_errors() -> None:
    torch._dynamo.config.suppress_errors = False


def forget_decompositions() -> None:
    """Inductor keeps its table from the first compilation on, and would miss any registered later."""
    torch._inductor.decomposition.fast_random_decomps.cache_clear()


def eager_random_numbers() -> Any:
    return torch._inductor.config.patch(fallback_random=True)


# Inductor


def build_kernels_atomically() -> None:
    """Inductor links straight into its cache, so a killed worker would leave half a library for every later run."""
    from torch._inductor import cpp_builder

    build = cpp_builder.run_compile_cmd

    def build_then_rename(command: str, *args: Any, **kwargs: Any) -> Any:
        words = shlex.split(command)
        if "-o" not in words or not words[words.index("-o") + 1].endswith((".so", ".gch", ".pch")):
            return build(command, *args, **kwargs)
        position = words.index("-o") + 1
        target = words[position]
        words[position] = f"{target}.{os.getpid()}.partial"
        build(shlex.join(words), *args, **kwargs)
        os.replace(words[position], target)

    cpp_builder.run_compile_cmd = build_then_rename


def share_instruction_set_checks(folder: str) -> None:
    """Inductor starts a Python for each vector instruction set that it probes. One worker's answers serve all."""
    from torch._inductor.cpu_vec_isa import VecISA

    check, load_with_torch = VecISA.check_build, VecISA._avx_py_load
    # Before 2.13 each probe imports torch. Loading its libraries is enough, and a failure gets the full probe.
    libraries = [os.path.join(TORCH_FOLDER, "lib", name) for name in ("libc10.so", "libtorch_cpu.so")]
    load_quickly = f"import ctypes\nfor path in {[*libraries, '__lib_path__']}: ctypes.CDLL(path)"

    loaders = [load_quickly] * ("import torch" in load_with_torch) + [load_with_torch]

    def probe(isa: Any, code: str, loader: str) -> bool:
        VecISA._avx_py_load = loader
        return bool(check(isa, code))

    def check_once(self: Any, code: str) -> bool:
        answer = Path(folder, "isa-" + key_of(f"{self.build_arch_flags()} {code}".encode()))
        if not answer.exists():
            write_atomically(answer, b"1" if any(probe(self, code, loader) for loader in loaders) else b"")
        return bool(answer.read_bytes())

    VecISA.check_build = check_once


@contextlib.contextmanager
def before_each_kernel_build(callback: Callable[[], None]) -> Iterator[None]:
    """Call back when Inductor has written a graph's code and is about to build it."""
    from torch._inductor.graph import GraphLowering

    build = GraphLowering._compile_to_module_lines

    def announce_then_build(self: Any, *args: Any, **kwargs: Any) -> Any:
        callback()
        return build(self, *args, **kwargs)

    GraphLowering._compile_to_module_lines = announce_then_build
    try:
        yield
    finally:
        GraphLowering._compile_to_module_lines = build


@contextlib.contextmanager
def compiler_steps(skips_step: Callable[[str, str], bool], skips_pattern: Callable[[str], bool]) -> Iterator[None]:
    """Answer in CompilerBisector's place, which would keep its state in files, and for each pattern that matches."""
    from torch._inductor import pattern_matcher
    from torch._inductor.compiler_bisector import CompilerBisector

    def disable_subsystem(backend: str, subsystem: str, debug_info: Callable[[], str] | None = None) -> bool:
        return skips_step(subsystem, debug_info() if debug_info else subsystem)

    def unless_skipped(apply: Callable[..., None]) -> Callable[..., None]:
        def apply_pattern(entry: Any, *args: Any) -> None:
            function = getattr(entry, "handler", None) or entry.extra_check
            if not skips_pattern(getattr(entry, "pattern_name", None) or getattr(function, "__name__", "pattern")):
                apply(entry, *args)

        return apply_pattern

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(CompilerBisector, "disable_subsystem", disable_subsystem))
        for kind in pattern_matcher.PatternEntry.__subclasses__():
            stack.enter_context(mock.patch.object(kind, "apply", unless_skipped(kind.apply)))
        yield


# Dynamo


@contextlib.contextmanager
def intercepted_compile(replacement: Callable[..., Any]) -> Iterator[None]:
    """Route every form of torch.compile to `replacement(optimize, backend, **options)`."""
    optimize = torch._dynamo.optimize

    @functools.wraps(optimize)
    def intercepted(backend: Any = "inductor", **options: Any) -> Any:
        return replacement(optimize, backend, **options)

    with mock.patch.object(torch._dynamo, "optimize", intercepted):
        yield


def compile_unseen(model: Any, backend: Callable[..., Any], dynamic: bool | None) -> Any:
    """torch.compile, past the interception."""
    return torch._dynamo.eval_frame.optimize(backend, dynamic=dynamic)(model)


def aoti_owner() -> Any:
    """The module of aoti_compile_and_package and aoti_load_package."""
    return torch._inductor


def unwrap_backend(backend: Any) -> tuple[Any, str | None, dict[str, Any]]:
    """The backend (a name or a callable), mode and options that the user passed."""
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        for mode, options in torch._inductor.list_mode_options().items():
            if options and options == backend.config:
                return "inductor", mode, {}
        return "inductor", None, dict(backend.config)
    if isinstance(backend, torch._TorchCompileWrapper):
        named = find_backend(backend.compiler_name) is backend.compiler_fn
        chosen = backend.compiler_name if named else backend.compiler_fn
        return chosen, backend.kwargs.get("mode"), dict(backend.kwargs.get("options") or {})
    return backend, None, {}


@contextlib.contextmanager
def seeming_to_compile() -> Iterator[None]:
    """Code that asks is told that Dynamo traces it, under whatever name it has imported the question."""
    questions = {ask: ask.__code__ for ask in (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)}
    try:
        for ask in questions:
            ask.__code__ = (lambda: True).__code__
        yield
    finally:
        for ask, code in questions.items():
            ask.__code__ = code


def graph_breaks() -> Counter[str]:
    """How often Dynamo has given each reason."""
    return Counter(torch._dynamo.utils.counters["graph_break"]) + Counter(torch._dynamo.utils.counters["unimplemented"])


def checkpoint_as_eager_does(module: Any) -> None:
    """Run uncompiled, Dynamo's op for a checkpoint draws new random numbers when it recomputes."""
    for part in module.modules():
        nodes = _checkpoints_in(part)
        for node in nodes:
            node.target = torch.utils.checkpoint.checkpoint
            node.kwargs = {**node.kwargs, "use_reentrant": False}
        if nodes:
            part.recompile()


@contextlib.contextmanager
def checkpoints_noted(on_checkpoint: Callable[[], None]) -> Iterator[None]:
    """Call back when Dynamo hands a backend a graph that holds a checkpoint, at any depth."""
    owner = torch._dynamo.output_graph.OutputGraph
    hand_over = owner.call_user_compiler

    def noted(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(_checkpoints_in, module.modules())):
            on_checkpoint()
        return hand_over(self, module, *args, **kwargs)

    with mock.patch.object(owner, "call_user_compiler", noted):
        yield


def _checkpoints_in(module: Any) -> list[Any]:
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    return [
        node for node in nodes if is_higher_order(node.target) and node.target.name() == "tag_activation_checkpoint"
    ]


def find_backend(name: str) -> Any:
    try:
        return torch._dynamo.lookup_backend(name)
    except torch._dynamo.exc.InvalidBackend:
        return None


def keep_from_dynamo(function: Callable[..., Any]) -> None:
    """Run this function's own frame uncompiled, even when it is called from a compiled one."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def uncompiled(value: Any) -> Any:
    """The module or function behind the result of torch.compile."""
    if isinstance(value, torch.nn.Module):
        return value._modules.get("_orig_mod", value)
    if callable(value) and not getattr(value, "_torchdynamo_disable", False):
        return getattr(value, "_torchdynamo_orig_callable", value)
    return value


def settings_of_compiled(compiled: Any) -> dict[str, Any] | None:
    """The arguments of the torch.compile call that made this module or function, if they can be found."""
    function = getattr(compiled, "_compiled_call_impl", None) or compiled
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    candidates = (getattr(compiled, "dynamo_ctx", None), *cells)
    context = next((found for found in candidates if isinstance(found, torch._dynamo.eval_frame.OptimizeContext)), None)
    inner = getattr(context, "callback", None)
    while inner is not None and not isinstance(inner, (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper)):
        inner = getattr(inner, "_torchdynamo_orig_backend", None)
    if inner is None:
        return None
    backend, mode, options = unwrap_backend(inner)
    fullgraph = bool(getattr(context, "fullgraph", False))
    return {
        "backend": backend,
        "mode": mode,
        "options": options or None,
        "dynamic": inner.dynamic,
        "fullgraph": fullgraph,
    }


def owner_of_call(function: Any) -> Any:
    """The module behind the bound method that `model.compile()` compiles, else the function."""
    return function.__self__ if getattr(function, "__name__", "") == "_call_impl" else function


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """What was set on a module: its attributes, parameters, buffers and children."""
    standard = vars(torch.nn.Module())
    own = {key: value for key, value in vars(module).items() if key not in standard and key != "_compiled_call_impl"}
    return {"training": module.training, **own, **module._parameters, **module._buffers, **module._modules}


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def numpy_function_in(target: Any) -> str | None:
    """Dynamo puts NumPy calls in a graph inside wrappers that it cannot trace again."""
    is_wrapper = type(target).__module__ == "torch._dynamo.utils" and type(target).__name__.startswith("numpy_")
    return target.__name__.removeprefix("wrapped_") if is_wrapper else None


def triton_launch(arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The kernel and the constant arguments, which a node of Dynamo's names by their place in a table."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    constants = kernel_side_table.get_constant_args(arguments["constant_args_idx"])
    return kernel_side_table.get_kernel(arguments["kernel_idx"]), constants


def example_value(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def is_boxed_float(placeholder: Any) -> bool:
    """Dynamo passes a Python float that may vary as a 0-d tensor, and reads it back with item()."""
    boxed = getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return boxed and all(user.op == "call_method" and user.target == "item" for user in placeholder.users)


def symbol_of(size: Any) -> Any:
    """The expression behind a symbolic size, or None for a fixed one."""
    if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
        return size.node.expr
    return None


def aot_backend(compiler: Callable[..., Any], backward_compiler: Callable[..., Any], decompose: bool) -> Any:
    """A backend that hands the ATen forward and backward graphs to these compilers."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def boxed(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        return lambda graph, inputs: torch._functorch.aot_autograd.make_boxed_func(compile_graph(graph, inputs))

    return aot_autograd(
        fw_compiler=boxed(compiler),
        bw_compiler=boxed(backward_compiler),
        decompositions=select_decomp_table() if decompose else None,
        partition_fn=min_cut_rematerialization_partition if decompose else default_partition,
        keep_inference_input_mutations=True,
    )


@contextlib.contextmanager
def changed_aot_autograd(change: str, on_use: Callable[[], None]) -> Iterator[None]:
    """Whatever backend uses AOTAutograd gets an "uncompiled backward", or the "other partitioner"."""
    from torch._dynamo.backends import common, debugging
    from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition

    original = common.aot_module_simplified

    def changed(*args: Any, **kwargs: Any) -> Any:
        on_use()
        if change == "uncompiled backward":
            kwargs["bw_compiler"] = debugging.boxed_nop
        elif kwargs.get("partition_fn", default_partition) is default_partition:
            kwargs["partition_fn"] = min_cut_rematerialization_partition
        else:
            kwargs["partition_fn"] = default_partition
        return original(*args, **kwargs)

    with mock.patch.object(common, "aot_module_simplified", changed):
        yield


def enable_logs(*artifacts: str) -> list[logging.Logger]:
    """Returns the loggers that records end at."""
    levels = dict.fromkeys(("dynamo", "aot", "inductor", "export"), logging.INFO)
    torch._logging.set_logs(**levels, **dict.fromkeys(artifacts, True))
    return [logging.getLogger(name) for name in torch._logging._internal.log_registry.get_log_qnames()]


def checkpoint_context_fn(node: Any) -> Any:
    """The policy of a selective checkpoint, which Dynamo notes on its subgraph, or None."""
    return getattr(node.graph.owning_module, node.args[0].target).meta.get("_checkpoint_context_fn")


def compiled_in_place(model: Any) -> bool:
    return getattr(model, "_compiled_call_impl", None) is not None

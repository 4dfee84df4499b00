"""The steps of one Inductor compilation, and the buffers of its kernels."""

from __future__ import annotations

import contextlib
import inspect
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from reprokit.compat.patching import find, replacement
from reprokit.compat.paths import TORCH_FOLDER

PRE_GRAD, JOINT, POST_GRAD = PHASES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")
TAP = "torch._inductor.hooks.run_intermediate_hooks("

_OBSERVER = "torch.fx.passes.graph_transform_observer.GraphTransformObserver"
_COMPILED = "torch._inductor.output_code.CompiledFxGraph"

Run = Callable[[], Any]


def _around(path: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Patch a function with `around(run, *args)`, where `run()` makes the original call."""
    return replacement(path, lambda real: lambda *a, **k: around(partial(real, *a, **k), *a))


@contextlib.contextmanager
def passes(around_phase: Callable[[str, Any, Run], Any], around_pass: Callable[[str, Run], Any]) -> Iterator[None]:
    """Watch each phase, which gets a graph module and may return another, and each named pass in it."""

    def one_phase(name: str, run: Run, module: Any, *rest: Any) -> Any:
        return around_phase(name, module, run)

    def one_pass(run: Run, observer: Any, function: Any) -> Any:
        own_name = getattr(function, "__name__", type(function).__name__)
        return around_pass(f"{observer.passname}: {own_name}" if is_users(function) else observer.passname, run)

    with contextlib.ExitStack() as stack:
        for name in PHASES:
            stack.enter_context(_around(f"torch._inductor.compile_fx._recursive_{name}", partial(one_phase, name)))
        for method in ("apply_graph_pass", "apply_gm_pass"):
            stack.enter_context(_around(f"{_OBSERVER}.{method}", one_pass))
        yield


def compiled_graphs(on_built: Callable[[Any, Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Call back with each compiled graph that Inductor builds, and its FX graph."""

    def build(run: Run, compiled: Any, call: Any, lowering: Any, *rest: Any) -> None:
        run()
        on_built(compiled, lowering.graph)

    return _around(f"{_COMPILED}.__init__", build)


def compiled_graph_calls(around: Callable[[Run, Any, list[Any]], Any]) -> contextlib.AbstractContextManager[Any]:
    """Put `around(run, compiled graph, inputs)` around each call of a compiled graph."""
    return _around(f"{_COMPILED}.__call__", around)


def key_of(compiled: Any) -> str:
    return str(compiled.cache_key)


def is_backward(compiled: Any) -> bool:
    return bool(compiled.fx_kwargs.get("is_backward"))


def mutated_inputs(compiled: Any) -> set[int]:
    return set(compiled.mutated_input_idxs)


def source_of(compiled: Any) -> str:
    with open(find("torch._inductor.codecache.get_path")(compiled.cache_key, "py")[2], encoding="utf-8") as file:
        return file.read()


def constants_of(compiled: Any) -> dict[str, Any]:
    return dict(compiled.constants or {})


@contextlib.contextmanager
def buffers_tapped(
    on_buffer: Callable[[Any, str, Any, str], bool], guard: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[None]:
    """Have the generated wrapper hand each finished buffer to `buffers_received`. The kernels stay as they are.

    `on_buffer(FX graph, buffer, node, kernel)` says whether to. The node is None if the buffer holds no node's value.
    This code runs inside `guard()`.
    """
    from torch._inductor.virtualized import V

    kernel, tapped = "", set[tuple[Any, str]]()

    def launch(run: Run, wrapper: Any, name: str = "", *rest: Any) -> Any:
        nonlocal kernel
        kernel = name
        return run()

    def free_buffers(run: Run, scheduler: Any) -> None:
        with guard():
            tap_finished(scheduler)
        run()

    def tap_finished(scheduler: Any) -> None:
        lowering, current = V.graph, scheduler.current_node
        finished = {*scheduler.available_buffer_names, *(current.get_buffer_names() if current else ())}
        # A kernel skips the store of a value that only it reads, also where that would have been in place.
        for name in sorted(finished - {*lowering.removed_buffers, *lowering.inplaced_to_remove}):
            if (lowering.graph, name) in tapped or name not in scheduler.name_to_buf:
                continue
            tapped.add((lowering.graph, name))
            buffer = scheduler.name_to_buf[name].node
            if not buffer.has_tensor_output():
                continue
            in_python = not (lowering.cpp_wrapper or getattr(lowering, "fx_wrapper", False))
            node = buffer.get_origin_node() if in_python and name not in lowering.mutated_buffers else None
            if on_buffer(lowering.graph, name, node, _extern_name(buffer) or kernel):
                # A buffer that the same call went on to overwrite has lost its name by then.
                lowering.wrapper_code.writeline(f"{TAP}{name!r}, locals().get({name!r}))")

    with (
        _around("torch._inductor.codegen.wrapper.PythonWrapperCodegen.generate_kernel_call", launch),
        _around("torch._inductor.scheduler.Scheduler.free_buffers", free_buffers),
    ):
        yield


def _extern_name(buffer: Any) -> str | None:
    if type(buffer).__name__ == "MultiOutput":
        return _extern_name(buffer.inputs[0])
    return getattr(buffer, "python_kernel_name", None)


def buffers_received(receive: Callable[[str, Any], None]) -> contextlib.AbstractContextManager[Any]:
    return find("torch._inductor.hooks.intermediate_hook")(receive)


def has_users_lowering(target: Any) -> bool:
    return is_users(torch._inductor.lowering.lowerings.get(target))


def is_lowering_pattern(target: Any) -> bool:
    """Tell whether a pass has put in a function of Inductor's IR, which takes no tensors."""
    return hasattr(target, "_inductor_lowering_function")


def is_users(function: Any, depth: int = 4) -> bool:
    """Tell whether a function, or one that it wraps, comes from outside torch."""
    if isinstance(function, partial):
        return is_users(function.func, depth)
    if not inspect.isroutine(function):
        return depth == 4 and callable(function) and not type(function).__module__.startswith("torch.")
    if (code := getattr(function, "__code__", None)) is None:
        return False
    file = code.co_filename
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    if not (is_standard or file.startswith(TORCH_FOLDER)):
        return True
    inner = []
    for cell in getattr(function, "__closure__", None) or () if depth else ():
        with contextlib.suppress(ValueError):  # it is empty
            inner.append(cell.cell_contents)
    return any(is_users(value, depth - 1) for value in inner if inspect.isfunction(value))


def was_mutated_while_tracing(source: Any) -> bool:
    example = source.meta.get("example_value")
    return isinstance(example, torch.Tensor) and (example.is_inference() or example._version > 0)


def decomposed_from(node: Any, target: Any) -> Any:
    """Return the operator whose decomposition made this node, if one did."""
    original = node.meta.get("original_aten")
    return original if original != target and not getattr(original, "is_view", False) else None


def origin_of(node: Any) -> object:
    """Return a value that is equal for the ATen nodes which come from one node of Dynamo's graph."""
    return node.stack_trace, [source.name for source in node.meta.get("from_node", ())]


def attention_by_math(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]

"""The steps of one Inductor compilation, and the buffers of its kernels."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from reprokit.compat.origins import is_outside_torch
from reprokit.compat.patching import replacement
from reprokit.compat.paths import TORCH_FOLDER

PRE_GRAD, JOINT, POST_GRAD = PHASES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")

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
        return around_pass(f"{observer.passname}: {own_name}" if is_outside_torch(function) else observer.passname, run)

    with contextlib.ExitStack() as stack:
        for name in PHASES:
            stack.enter_context(_around(f"torch._inductor.compile_fx._recursive_{name}", partial(one_phase, name)))
        for method in ("apply_graph_pass", "apply_gm_pass"):
            stack.enter_context(_around(f"{_OBSERVER}.{method}", one_pass))
        yield


@contextlib.contextmanager
def patterns_applied_through(wrap: Callable[[Callable[..., None]], Callable[..., None]]) -> Iterator[None]:
    """Wrap the method by which each kind of Inductor's patterns rewrites a match."""
    from torch._inductor.pattern_matcher import PatternEntry

    with contextlib.ExitStack() as stack:
        for kind in PatternEntry.__subclasses__():
            stack.enter_context(mock.patch.object(kind, "apply", wrap(kind.apply)))
        yield


def applied_patterns(on_match: Callable[[str, str, list[Any]], None]) -> contextlib.AbstractContextManager[None]:
    """Call back with the name of each pattern that is about to be applied, its place, and the nodes that it matched."""

    def noting(apply: Callable[..., None]) -> Callable[..., None]:
        def apply_pattern(entry: Any, match: Any, *args: Any) -> None:
            if code := getattr(_function_of(entry), "__code__", None):
                name, place = code.co_name, ""  # one of the user's has been copied out of its file
                if (file := code.co_filename).startswith(TORCH_FOLDER):
                    name, place = (
                        f"{Path(file).stem}: {name}",
                        f"torch/{file[len(TORCH_FOLDER) :]}:{code.co_firstlineno}",
                    )
                on_match(name, place, list(match.nodes))
            apply(entry, match, *args)

        return apply_pattern

    return patterns_applied_through(noting)


def _function_of(entry: Any) -> Any:
    """Return the function that spells a pattern, or that rewrites its matches."""
    if (function := getattr(entry, "handler", None)) is None and inspect.isfunction(check := entry.extra_check):
        function = _in_closure(check, "search_fn")
    function = _in_closure(function, "partial_func") or function  # as attention's patterns are wrapped for inference
    while isinstance(function := function and inspect.unwrap(function), partial):
        function = function.func
    return function


def _in_closure(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if inspect.isfunction(function) else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


class InterpretedGraph:
    """Stands for one of Inductor's compiled graphs, and runs the ops one by one."""

    source_code = ""

    def __init__(self, module: Any, settings: Any) -> None:
        self._module, self.fx_kwargs, self.cache_key = module, settings, f"interpreted {id(self)}"
        self._boxed_call = True  # of the instance, from which torch's wrappers copy it

    def __call__(self, inputs: list[Any]) -> Any:
        with torch.no_grad():
            return list(torch.fx.Interpreter(self._module).boxed_run(inputs))

    def post_compile(self, *args: Any) -> None:
        pass

    set_triton_bundle = post_compile


@contextlib.contextmanager
def compiled_graph_calls(around: Callable[[Run, Any, list[Any]], Any]) -> Iterator[None]:
    """Put `around(run, compiled graph, inputs)` around each call of a compiled graph."""
    with _around(f"{_COMPILED}.__call__", around), _around(f"{__name__}.InterpretedGraph.__call__", around):
        yield


def key_of(compiled: Any) -> str:
    return str(compiled.cache_key)


def is_backward(compiled: Any) -> bool:
    return bool(compiled.fx_kwargs.get("is_backward"))


def mutated_inputs(compiled: Any) -> set[int]:
    return set(compiled.mutated_input_idxs)


def source_of(compiled: Any) -> str:
    return str(compiled.source_code)


def globals_of(compiled: Any) -> dict[str, Any]:
    """Return those of its generated module. Call it before torch has wrapped the code for CUDA graphs."""
    return compiled.current_callable.__globals__


def constants_of(compiled: Any) -> dict[str, Any]:
    return dict(compiled.constants or {})


def has_users_lowering(target: Any) -> bool:
    return is_outside_torch(torch._inductor.lowering.lowerings.get(target))


def is_lowering_pattern(target: Any) -> bool:
    """Tell whether a pass has put in a function of Inductor's IR, which takes no tensors."""
    return hasattr(target, "_inductor_lowering_function")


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

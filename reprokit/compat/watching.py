"""The places through which every use of the compiler passes, and how to watch them without changing what they do."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

from reprokit.compat.dynamo import is_tracing, keep_from_dynamo
from reprokit.compat.graphs import BACKEND_CALL
from reprokit.compat.patching import find, replacement
from reprokit.compat.paths import TORCH_FOLDER
from reprokit.protocol.environment import PACKAGE_FOLDER

_CONTEXT = "torch._dynamo.eval_frame._TorchDynamoContext"
_WATCHING = "see the program's compiled calls"
# These only pass on what the user asked for.
_PLUMBING = tuple(
    os.path.join(TORCH_FOLDER, name)
    for name in (
        "__init__.py",
        "compiler/",
        "nn/modules/module.py",
        "_dynamo/eval_frame.py",
        "_dynamo/testing.py",
        "_dynamo/compiled_autograd.py",
    )
)
_ON_THE_USERS_BEHALF = ("runner.py", "model_files.py", "live.py", "compiled_autograd.py")

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # gets a function and its arguments


def compiled_functions(watch: Callable[[Any, Any], Around]) -> contextlib.AbstractContextManager[Any]:
    """Put what `watch(context, function)` returns around each function that a Dynamo context makes."""

    def decorate_and_watch(decorate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        compiled, context, function = decorate(*args, **kwargs), args[0], [*args, *kwargs.values()][1]
        compiles = isinstance(context, torch._dynamo.eval_frame.OptimizeContext) and not context.export
        if not (compiles and inspect.isfunction(compiled)):  # a module's or a class's method has been here
            return compiled
        return _wrapped(compiled, watch(context, function))

    return replacement(f"{_CONTEXT}.__call__", lambda f: with_around(f, decorate_and_watch), needed_to=_WATCHING)


def _wrapped(compiled: Any, around: Around) -> Any:
    @functools.wraps(compiled)
    def compile_wrapper(*args: Any, **kwargs: Any) -> Any:
        prior = torch._C._dynamo.eval_frame.set_eval_frame(None)
        try:
            return around(compiled, args, kwargs)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(prior)

    keep_from_dynamo(compile_wrapper)
    # Torch unwraps a function that is compiled or disabled again only if this names the function itself.
    vars(compile_wrapper).update(_torchdynamo_wrapper_id=id(compile_wrapper), __wrapped__=compiled.__wrapped__)
    return compile_wrapper


def dynamic_overridden(dynamic: bool) -> contextlib.AbstractContextManager[Any]:
    def overriding(construct: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: construct(*args, **{**kwargs, "dynamic": dynamic})

    return replacement("torch._dynamo.eval_frame.OptimizeContext.__init__", overriding, needed_to="apply --dynamic")


def traced_frames(around: Around) -> contextlib.AbstractContextManager[Any]:
    """Put `around` around Dynamo's work on each frame."""
    return replacement("torch._dynamo.convert_frame._compile", lambda f: with_around(f, around), needed_to=_WATCHING)


def backend_calls(around: Around) -> contextlib.AbstractContextManager[Any]:
    """Put `around` around the call of a backend. Its arguments are the output graph, the module and example inputs."""
    return replacement(BACKEND_CALL, lambda f: with_around(f, around), needed_to=_WATCHING)


def backward_passes(around: Around) -> contextlib.AbstractContextManager[Any]:
    return replacement("torch.autograd._engine_run_backward", lambda f: with_around(f, around))


def with_around(function: Callable[..., Any], around: Around) -> Callable[..., Any]:
    """Compiled code may call it. Dynamo then gets the frames of `function` as it would have, and none of `around`."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def under(callback: Any, /, *args: Any, **kwargs: Any) -> Any:
        set_eval_frame(callback)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(None)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        prior = set_eval_frame(None)
        try:
            return around(function if prior is None else functools.partial(under, prior), args, kwargs)
        finally:
            set_eval_frame(prior)

    keep_from_dynamo(watched)
    return watched


def made_by_torch() -> bool:
    """Tell whether torch compiles for its own ends, as torch.cond and flex_attention do even in eager."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith((PACKAGE_FOLDER, *_PLUMBING)):
        if frame.f_code.co_filename.endswith(_ON_THE_USERS_BEHALF):
            return False
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(TORCH_FOLDER)


def is_switched_off() -> bool:
    """Tell whether a compiled function would now run as it is, because of a stance or since a tracer calls it."""
    stance = torch._dynamo.eval_frame._stance.stance
    return stance == "force_eager" or is_tracing()


def options_of(context: Any) -> dict[str, Any]:
    return {"nopython": context.fullgraph, "dynamic": context._dynamic}


def backend_of(context: Any) -> Any:
    """Return the backend that a call under this context gets now."""
    forced = torch._dynamo.eval_frame._stance.backend
    return forced or _innermost(context.callback)


def backend_of_graph(output_graph: Any) -> Any:
    backend = output_graph.compiler_fn
    # DistributedDataParallel puts a splitter in front of it.
    return _innermost(getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend))


def _innermost(backend: Any) -> Any:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def use_backend(output_graph: Any, backend: Any) -> None:
    output_graph.compiler_fn = torch._dynamo.eval_frame.get_compiler_fn(backend)


def ready_to_call(compiled: Any) -> Any:
    """Generate a lazy graph module's code now, as Dynamo does when a backend returns one."""
    module = getattr(compiled, "__self__", compiled)
    if not isinstance(module, torch.fx._lazy_graph_module._LazyGraphModule):
        return compiled
    module.force_recompile(module)
    return compiled if compiled is module or compiled.__name__ != "_lazy_forward" else module.forward


def is_control_flow(error: BaseException) -> bool:
    """Tell whether torch raises this to steer itself, and will catch it."""
    names = ("RestartAnalysis", "SkipFrame", "_StopRecomputationError")
    return any(base.__name__ in names for base in type(error).__mro__)


def becomes_a_graph_break(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.Unsupported)


def callee_of(function: Any) -> Any:
    """Return the function or module that the user compiled, from what torch hands to a context."""
    function = torch._dynamo.eval_frame.innermost_fn(function)
    if getattr(function, "__code__", None) is torch._dynamo.external_utils.wrap_inline(len).__code__:
        return callee_of(function.__wrapped__)
    is_module_call = getattr(function, "__name__", "") in ("_call_impl", "_wrapped_call_impl")
    return getattr(function, "__self__", function) if is_module_call else function


def uses_cuda_graphs(mode: str | None, options: dict[str, Any]) -> bool:
    by_mode = mode in ("reduce-overhead", "max-autotune")
    config = find("torch._inductor.config")
    return bool(by_mode or options.get("triton.cudagraphs") or config.triton.cudagraphs)


def exported_modules(around: Around) -> contextlib.AbstractContextManager[Any]:
    return replacement("torch.export.ExportedProgram.module", lambda f: with_around(f, around))

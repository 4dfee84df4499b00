"""Dynamo's contexts and backends."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reprokit.compat.patching import find, replace_for_good, replacement
from reprokit.compat.static import is_a, namespace


def arguments_of_repro(load_args: Callable[[Any], None], save_dir: str) -> list[Any]:
    """Run the `load_args` of a generated repro."""
    from torch._dynamo.debug_utils import InputReader

    reader = InputReader(save_dir)
    load_args(reader)
    return list(reader.args)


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


def on_each_set(note: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Call `note` whenever Dynamo traces a set, whose items it keeps in another order than Python does."""

    def noting(initialize: Callable[..., None]) -> Callable[..., None]:
        def __init__(*args: Any, **kwargs: Any) -> None:
            note()
            initialize(*args, **kwargs)

        return __init__

    return replacement("torch._dynamo.variables.builder.SetVariable.__init__", noting)


def graph_breaks() -> Counter[str]:
    """How often Dynamo has given each reason."""
    return Counter(torch._dynamo.utils.counters["graph_break"]) + Counter(torch._dynamo.utils.counters["unimplemented"])


def find_backend(name: str) -> Any:
    try:
        return torch._dynamo.lookup_backend(name)
    except torch._dynamo.exc.InvalidBackend:
        return None


def keep_from_dynamo(function: Callable[..., Any]) -> None:
    """Run this function's own frame uncompiled, even when it is called from a compiled one."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def never_compile(*functions: Callable[..., Any]) -> None:
    """Run these functions uncompiled, and all that they call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def opaque(function: Any) -> Any:
    """Make Dynamo break the graph at a call of this function, as it does at one written in C."""
    function._torchdynamo_disable = True
    return function


def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def uncompiled(value: Any) -> Any:
    """The module or function behind the result of torch.compile."""
    if is_a(value, torch.nn.Module):
        return dict(namespace(value).get("_modules", {}).items()).get("_orig_mod", value)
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


def without_function_names_in_logs() -> None:
    """For the sake of a debug message, each new process would tokenize every file that Dynamo traces."""
    replace_for_good("torch._dynamo.symbolic_convert.get_funcname", lambda original: lambda file, line: None)


def forget_trace_rules() -> None:
    """Dynamo looks torch's functions up by name at its first compilation, and would miss a patch that is made later."""
    if clear := find("torch._dynamo.trace_rules.clear_lru_cache"):
        clear()

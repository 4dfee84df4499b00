"""The ways into compiled code that do not pass through a function of torch.compile's, and the caches of that code."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from reprokit.compat.patching import replacement
from reprokit.compat.watching import Around, with_around

INDUCTOR_CODE, PACKAGES = "torch._inductor.output_code", "torch.export.pt2_archive._package"
INDUCTOR_CACHE, AUTOGRAD_CACHE = "torch._inductor.codecache", "torch._functorch._aot_autograd.autograd_cache"
PRECOMPILED, LIBRARIES = "torch._dynamo.aot_compile", "torch._export"

Patch = contextlib.AbstractContextManager[Any]
OnHit = Callable[[str, str, list[Any]], None]  # gets the cache's name, the entry's key and its compiled graphs


def _around(path: str, around: Around) -> Patch:
    return replacement(path, lambda function: with_around(function, around))


def inductor_code_calls(around: Around) -> Patch:
    return _around(f"{INDUCTOR_CODE}.CompiledFxGraph.__call__", around)


def package_calls(around: Around) -> Patch:
    return _around(f"{PACKAGES}.AOTICompiledModel.__call__", around)


def library_loads(around: Around) -> Patch:
    return _around(f"{LIBRARIES}.aot_load", around)


def precompiled_calls(around: Around) -> Patch:
    return _around(f"{PRECOMPILED}.AOTCompiledFunction.__call__", around)


def backend_of(precompiled: Any) -> str | None:
    return getattr(precompiled._artifacts, "backend_name", None)


def original_of(precompiled: Any) -> types.FunctionType:
    """Return the function that `aot_compile` was given, with the globals that its caller expects it to read."""
    code, env = precompiled._artifacts.original_code, precompiled._artifacts.runtime_env
    if (names := precompiled._extra_globals) is None:
        loaded = (vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType)
        home = next((names for names in loaded if names.get("__file__") == code.co_filename), {"torch": torch})
        is_home = all(home.get(name) is value for name, value in env.used_globals.items())
        names = home if is_home else {**home, **env.used_globals}
    function = types.FunctionType(code, names, code.co_name, env.argdefs, env.closure)
    function.__kwdefaults__ = getattr(env, "kwdefaults", None)
    return function


def inductor_cache_hits(on_hit: OnHit) -> Patch:
    return _hits(f"{INDUCTOR_CACHE}.FxGraphCache._lookup_graph", on_hit)


def autograd_cache_hits(on_hit: OnHit) -> Patch:
    return _hits(f"{AUTOGRAD_CACHE}.AOTAutogradCache._lookup", on_hit)


def _hits(path: str, on_hit: OnHit) -> Patch:
    def around(look_up: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        found = look_up(*args, **kwargs)
        if found and found[0] is not None:
            halves = (getattr(getattr(found[0], name, None), "result", None) for name in ("compiled_fw", "compiled_bw"))
            graphs = [each for each in (found[0], *halves) if hasattr(each, "source_code")]
            on_hit(path.split(".")[-2], str(args[0] if args else kwargs.get("key")), graphs)
        return found

    return replacement(path, lambda function: staticmethod(with_around(function, around)))

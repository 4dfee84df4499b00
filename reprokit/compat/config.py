"""The compiler's config modules, its state and its logs."""

from __future__ import annotations

import copy
import importlib
import logging
import os
import sys
import tempfile
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.utils._config_module import _UNSET_SENTINEL

from reprokit.compat.patching import replace_for_good

CONFIG_MODULES = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.fx.experimental._config",
    "torch.compiler.config",
    "torch._export.config",
)
_GRAPH_CACHES = (
    "torch._inductor.codecache.FxGraphCache",
    "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache",
)
_DETERMINISTIC = "torch._inductor.config.deterministic"


def changed_config() -> dict[str, Any]:
    """The entries of the loaded config modules that differ from torch's own defaults, by their dotted names.

    What an environment variable has set is a default. An alias shows under the name of its target.
    """
    changed = {}
    for name in CONFIG_MODULES:
        # Not through the module: that copies mutable defaults, imports the targets of aliases and warns.
        for key, entry in getattr(sys.modules.get(name), "_config", {}).items():
            value = _assigned(entry)
            if value is not _UNSET_SENTINEL and entry.env_value_force is _UNSET_SENTINEL:
                path = f"{name}.{key}"
                if not all(_same(value, default) for default in _defaults(path, entry)):
                    changed[path] = _copied(value)
    return changed


def restore_config(changed: dict[str, Any]) -> None:
    """Go back to an earlier result of `changed_config`."""
    now = changed_config()
    for path in now.keys() | changed.keys():
        module, key = _config_entry(path)
        if path not in changed:
            setattr(module, key, _copied(_defaults(path, module._config[key])[0]))
        elif not (path in now and _same(now[path], changed[path])):
            setattr(module, key, changed[path])


def _assigned(entry: Any) -> Any:
    value = entry.user_override
    return value.get() if type(value) is ContextVar else value


def _defaults(path: str, entry: Any) -> tuple[Any, ...]:
    """What a repro may find in the entry, unless it assigns to it."""
    default = entry.default if entry.env_value_default is _UNSET_SENTINEL else entry.env_value_default
    if path == _DETERMINISTIC:  # torch.use_deterministic_algorithms writes it, and a repro may leave out its `False`
        return (True,) if torch.are_deterministic_algorithms_enabled() else (False, default)
    return (default,)


def _same(value: Any, default: Any) -> bool:
    try:
        return bool(value == default)
    except Exception:  # such as an array, which has no one truth value
        return False


def _copied(value: Any) -> Any:
    """Copies containers, which the program may go on to change, but not the passes and functions in them."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return [_copied(item) for item in value]
    return copy.copy(value) if isinstance(value, (list, dict, set)) else value


def _config_entry(path: str) -> tuple[Any, str]:
    module = next((name for name in CONFIG_MODULES if path.startswith(f"{name}.")), "")
    return sys.modules.get(module), path.removeprefix(f"{module}.")


def has_config(path: str) -> bool:
    module, key = _config_entry(path)
    return key in getattr(module, "_config", {})


def config_value(path: str) -> Any:
    return getattr(*_config_entry(path))


def import_compiler() -> None:
    for name in (*CONFIG_MODULES, "torch._dynamo.testing", "torch._inductor.compile_fx", "torch.export._trace"):
        importlib.import_module(name)


def errors_surfaced() -> Any:
    return torch._dynamo.config.patch(suppress_errors=False)


def suppresses_errors() -> bool:
    return bool(torch._dynamo.config.suppress_errors)


def load_compiler() -> None:
    import_compiler()
    # Dynamo flushes the CPU's caches to time its guards for a log, which costs more than a small compilation.
    replace_for_good("torch._dynamo.guards.profile_guard_manager", lambda original: lambda *args: 0.0)


def reset_compiler(graph_caches: bool = False) -> None:
    """Forget all compilations. The graph caches would replay an earlier one, so they are off, or start empty."""
    torch.compiler.reset()
    for module, name in (
        (torch._inductor.config, "fx_graph_cache"),
        (torch._functorch.config, "enable_autograd_cache"),
    ):
        module._config[name].env_value_force = _UNSET_SENTINEL
        setattr(module, name, graph_caches)
    if graph_caches:
        torch.compiler.config.cache_key_tag = os.urandom(8).hex()
        folder = tempfile.mkdtemp()  # the user's caches would keep these entries, which nothing reads again
        for cache in _GRAPH_CACHES:
            own = staticmethod(partial(os.path.join, folder, cache))
            replace_for_good(f"{cache}._get_tmp_dir", lambda original, own=own: own)  # type: ignore[misc]
    torch._dynamo.config.suppress_errors = False


def set_compile_threads(threads: int) -> None:
    torch._inductor.config.compile_threads = threads


def enable_logs(*artifacts: str) -> list[logging.Logger]:
    """Returns the loggers that records end at."""
    levels = dict.fromkeys(("dynamo", "aot", "inductor", "export"), logging.INFO)
    torch._logging.set_logs(**levels, **dict.fromkeys(artifacts, True))
    return [logging.getLogger(name) for name in torch._logging._internal.log_registry.get_log_qnames()]

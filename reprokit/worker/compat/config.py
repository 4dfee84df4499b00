"""The compiler's config modules, its state and its logs."""

from __future__ import annotations

import copy
import importlib
import logging
import sys
from typing import Any

import torch

from reprokit.worker.compat.patching import replace_for_good

CONFIG_MODULES = (
    "torch._dynamo.config",
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.fx.experimental._config",
    "torch.compiler.config",
)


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


def import_compiler() -> None:
    for name in (*CONFIG_MODULES, "torch._dynamo.testing", "torch._inductor.compile_fx", "torch.export._trace"):
        importlib.import_module(name)


def errors_surfaced() -> Any:
    return torch._dynamo.config.patch(suppress_errors=False)


def load_compiler() -> None:
    import_compiler()
    # Dynamo flushes the CPU's caches to time its guards for a log, which costs more than a small compilation.
    replace_for_good("torch._dynamo.guards.profile_guard_manager", lambda original: lambda *args: 0.0)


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


def eager_random_numbers() -> Any:
    return torch._inductor.config.patch(fallback_random=True)


def enable_logs(*artifacts: str) -> list[logging.Logger]:
    """Returns the loggers that records end at."""
    levels = dict.fromkeys(("dynamo", "aot", "inductor", "export"), logging.INFO)
    torch._logging.set_logs(**levels, **dict.fromkeys(artifacts, True))
    return [logging.getLogger(name) for name in torch._logging._internal.log_registry.get_log_qnames()]

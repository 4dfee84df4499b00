"""The global state under which a call runs: modes, precision flags and compiler settings."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from reprokit.core.case import Settings, Statement
from reprokit.core.errors import Unsupported
from reprokit.core.jobs import DescribeDefaults
from reprokit.worker import compat
from reprokit.worker.snapshot import dtype_name

# Settings that only steer logs, caches and PyTorch's own debugging aids.
TOOLING = re.compile(
    r"\.(repro_\w+|verbose\w*|debug\w*|log_\w+|trace\.\w+|suppress_errors|disable|compile_threads|worker_\w+"
    r"|\w*remote\w*cache|fx_graph_cache|enable_autograd_cache|force_disable_caches|\w+_dir(_root)?|_\w+_ignore\w*)$"
)
_ATTRIBUTES = (
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "conv.fp32_precision")),
    *(f"backends.cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.mkldnn.enabled",
)
_GETTERS_AND_SETTERS = {
    "get_default_dtype": "set_default_dtype",
    "get_num_threads": "set_num_threads",
    "is_anomaly_enabled": "set_anomaly_enabled",
    **{
        f"backends.cuda.{name}_sdp_enabled": f"backends.cuda.enable_{name}_sdp"
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
}


def _state() -> dict[str, Any]:
    """Each value, under the statement that sets it with `{}` in the value's place."""
    state = {
        f"{name} = {{}}": value for name, value in compat.config.config_values().items() if not TOOLING.search(name)
    }
    state.update({f"torch.{name} = {{}}": attrgetter(name)(torch) for name in _ATTRIBUTES})
    state.update(
        {f"torch.{setter}({{}})": attrgetter(getter)(torch)() for getter, setter in _GETTERS_AND_SETTERS.items()}
    )
    warn_only = ", warn_only=True" * torch.is_deterministic_algorithms_warn_only_enabled()
    state[f"torch.use_deterministic_algorithms({{}}{warn_only})"] = torch.are_deterministic_algorithms_enabled()
    try:
        state["torch.set_float32_matmul_precision({})"] = torch.get_float32_matmul_precision()
    except RuntimeError:  # it refuses once the newer setting below was used
        state["torch.backends.cuda.matmul.fp32_precision = {}"] = torch.backends.cuda.matmul.fp32_precision
    return state


class GlobalState:
    """Made before the script starts, so that it can tell what the script changed."""

    def __init__(self, defaults: dict[str, Any] | None = None) -> None:
        """With `defaults`, from a fresh process, what they do not name counts as unchanged."""
        self._current = _state()
        self._defaults = {**self._current, **(defaults or {})}

    def look(self) -> None:
        """Before a compiled call, since Dynamo changes settings of its own during one."""
        self._current = _state()

    def changes(self, spell: Callable[[Any], str], note: Callable[[str], None]) -> list[Statement]:
        statements = []
        for template, value in self._current.items():
            with contextlib.suppress(Exception):  # such as a tensor, which has no one truth value
                if template in self._defaults and value == self._defaults[template]:
                    continue
            try:
                statements.append(Statement(template.replace("{}", spell(value)), "config"))
            except Unsupported as error:
                note(f"{template.partition(' ')[0]} is left at its default in cases: {error}")
        return statements


def with_current_modes(settings: Settings) -> Settings:
    grad_mode = "enable_grad" if torch.is_grad_enabled() else "no_grad"
    autocast = tuple(
        (device, dtype_name(torch.get_autocast_dtype(device)))
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    )
    return replace(
        settings, grad_mode="inference_mode" if torch.is_inference_mode_enabled() else grad_mode, autocast=autocast
    )


@DescribeDefaults.handler
def describe_defaults(job: DescribeDefaults) -> tuple[dict[str, Any], list[str]]:
    plain = (type(None), bool, int, float, str, torch.dtype)
    return {key: value for key, value in _state().items() if isinstance(value, plain)}, sys.path

"""Autograd's nodes and its engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from reprokit.compat import tensors


def inside_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def next_autograd_node() -> int:
    return int(torch.autograd._get_sequence_nr())


def running_autograd_node() -> int:
    node = torch._C._current_autograd_node()
    return int(node._sequence_nr()) if node else -1


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def paths_of_hooks(path: str, tensor: torch.Tensor) -> list[tuple[str, Any]]:
    hooks = (tensor._backward_hooks or {}).values()
    return [(f"list({path}._backward_hooks.values())[{at}]", hook) for at, hook in enumerate(hooks)]


def gradient_is_watched(tensor: torch.Tensor) -> bool:
    """Tell whether the program has asked for the gradient of a tensor that is no leaf."""
    return bool(tensor.retains_grad or tensor._backward_hooks)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """Return the program's own pack and unpack hooks. Torch's, as for a checkpoint, change no value."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks if hooks and not str(getattr(hooks[0], "__module__", "")).startswith("torch.") else None


def has_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def tangent_of(tensor: torch.Tensor) -> torch.Tensor | None:
    has_level = has_dual_level() and not tensors.is_transformed(tensor)
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent if has_level else None


def inside_compiled_backward() -> bool:
    """Tell whether the backward graph of a compiled call is being compiled or run."""
    return type(torch._C._current_autograd_node()).__name__ == "CompiledFunctionBackward"

"""Autograd's nodes and its engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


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

"""The insides of `nn.Module`."""

from __future__ import annotations

from typing import Any

import torch


def skip_rank_check(layer: torch.nn.Module) -> None:
    """Norm layers branch on their input's rank, which symbolic tracing does not know."""
    layer._check_input_dim = lambda input: None


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """What was set on a module: its attributes, parameters, buffers and children."""
    standard = vars(torch.nn.Module())
    own = {key: value for key, value in vars(module).items() if key not in standard and key != "_compiled_call_impl"}
    return {"training": module.training, **own, **module._parameters, **module._buffers, **module._modules}


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def compiled_in_place(model: Any) -> bool:
    return getattr(model, "_compiled_call_impl", None) is not None

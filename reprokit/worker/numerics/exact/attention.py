"""The GPU's fused attention operators, which take no float64, by the formula that they implement."""

from __future__ import annotations

import re
from typing import Any

import torch

from reprokit import compat
from reprokit.recorder.values.observe import restore_rng, rng_state

_FUSED = re.compile(r"aten\._scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_overrideable)?(_backward)?\.")


def is_fused(target: Any) -> bool:
    return compat.operators.is_overload(target) and bool(_FUSED.match(str(target)))


def by_math(target: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Run a fused op or its backward.

    In place of the logsumexp, which the formula does not need, the backward op gets the generators' state for dropout.
    """
    named, count = compat.operators.named_arguments(target, args, kwargs), compat.operators.result_count(target)
    operands = [named["query"], named["key"], named["value"], named.get("attn_bias")]
    if "backward" not in str(target):
        state = torch.tensor(list(b"".join(rng_state())) if named["dropout_p"] else [], dtype=torch.uint8, device="cpu")
        return _attention(named, *operands), state, *(torch.zeros(0) for _ in range(count - 2))
    leaves = [operand.detach().requires_grad_() for operand in operands if operand is not None]
    with torch.enable_grad(), torch.random.fork_rng(range(torch.cuda.device_count() if leaves[0].is_cuda else 0)):
        if named["dropout_p"]:
            saved = iter(named["logsumexp"].tolist())
            restore_rng(tuple(bytes(next(saved) for _ in state) for state in rng_state()))
        output = _attention(named, *leaves)
    gradients = torch.autograd.grad(output, leaves, named.get("grad_out", named.get("grad_out_")))
    return (*gradients, None)[:count]


def _attention(named: dict[str, Any], query: Any, key: Any, value: Any, bias: Any = None) -> torch.Tensor:
    grouped = query.shape[-3] != key.shape[-3]
    return compat.compilation.attention_by_math(
        query, key, value, bias, named["dropout_p"], named["is_causal"], scale=named["scale"], enable_gqa=grouped
    )

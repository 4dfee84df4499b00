"""The formula that stands in for the GPU's fused attention, which needs no GPU itself."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from reprokit.worker.numerics.exact import attention

aten = torch.ops.aten


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_forward_and_backward_are_those_of_sdpa(name, dropout):
    forward, backward = (
        getattr(aten, f"_scaled_dot_product_{name}_attention{end}").default for end in ("", "_backward")
    )
    assert attention.is_fused(forward) and attention.is_fused(backward)
    leaves = [torch.randn(2, heads, 5, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    cotangent = torch.randn(2, 4, 5, 8, dtype=torch.float64)
    given = {"dropout_p": dropout, "is_causal": True, "scale": 0.3}
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*leaves, enable_gqa=True, **given)
    given |= dict(zip(("query", "key", "value"), leaves, strict=True))
    torch.manual_seed(0)
    results = attention.by_math(forward, (), given)
    gradients = attention.by_math(backward, (cotangent,), {**given, "logsumexp": results[1]})
    assert len(results) == len(forward._schema.returns) and len(gradients) == len(backward._schema.returns)
    torch.testing.assert_close(
        (results[0], *gradients[:3]), (expected, *torch.autograd.grad(expected, leaves, cotangent))
    )

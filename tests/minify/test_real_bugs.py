"""Bugs of PyTorch's own. Each skips where plain PyTorch no longer shows it."""

import shutil

import pytest
import torch
from conftest import ROOT, ops_of


def skip_if_fixed(is_broken):
    if not is_broken:
        pytest.skip("this torch no longer has the bug")


@pytest.mark.long
def test_the_demo(user):
    def route(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(1) @ v

    q, k, v = torch.randn(3, 2, 3, 16, 16)
    skip_if_fixed(not torch.allclose(torch.compile(route)(q, k, v), route(q, k, v), atol=1e-3))
    report = user.minify_file(shutil.copy(ROOT / "examples/attention_over_heads.py", "."))
    assert (report.verdict.label, report.reduction.verified) == ("inductor/values", True)
    assert ops_of(report) == ["transpose", "matmul", "truediv", "softmax", "matmul"]
    assert report.reduction.text.count("\n") <= 80


def test_the_example_with_a_wrong_fake(user):
    report = user.check_file(shutil.copy(ROOT / "examples/wrong_fake_kernel.py", "."), fake=True)
    assert (report.verdict.label, report.verdict.op) == ("fake/metadata", "example.flip_rows")


@pytest.mark.long
def test_dynamo_reads_a_size_as_data(user):
    made = torch.compile(lambda x: torch.Tensor(x.size()), backend="eager")(torch.ones(3, 5))
    skip_if_fixed(made.shape != (3, 5))
    report = user.minify("""
        def like(x):
            return torch.Tensor(x.size()).fill_(1.0)

        stack = faults.Stack()
        torch.compile(lambda x: stack(x).sum() + like(x).sum(), backend="eager")(torch.randn(3, 8))
    """)
    assert report.verdict.stage == "dynamo"
    assert "Stack" not in report.reduction.text


def test_a_composite_op_whose_fake_has_other_strides(user):
    x = torch.randn(2, 8, 3).transpose(1, 2)
    with torch._subclasses.FakeTensorMode() as mode:
        fake = torch.max_pool1d(mode.from_tensor(x), 2)
    skip_if_fixed(fake.stride() != torch.max_pool1d(x, 2).stride())
    source = "torch.compile(lambda x: torch.max_pool1d(x.transpose(1, 2), 2).view(-1))(torch.randn(2, 8, 3))"
    assert user.check(source, fake=True).verdict.op == "aten.max_pool1d"

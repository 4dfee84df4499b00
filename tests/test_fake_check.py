"""Each kind of wrong fake is named, with a repro; right ones raise no alarm."""

import pytest
import torch
from conftest import statuses

from reprokit import compat
from reprokit.fake_check import OperatorCheck, Rules
from reprokit.model.errors import CannotTest

OP = """
library = torch.library.Library("demo", "DEF")
library.define("op{schema}")
library.impl("op", lambda x: {real}, "CPU")
{register}
model, inputs = (lambda x: {body}), [{x}]
"""


def planted(
    fake, real="x * 2", x="torch.randn(3, 4)", schema="(Tensor x) -> Tensor", body="torch.ops.demo.op(x.sin())"
):
    register = f'torch.library.register_fake("demo::op", lambda x: {fake})' if fake else ""
    return OP.format(**locals())


COMPLEX = "torch.randn(3, 4, dtype=torch.cfloat)"
WRONG = {
    "shape": (planted("x.new_empty(3, 5)"), "metadata", {}),
    "dtype": (planted("x.double()"), "metadata", {}),
    "device": (planted("x.to('meta')"), "metadata", {}),
    "stride": (planted("x.t().contiguous().t()"), "metadata", {}),
    "storage offset": (planted("x.clone()", real="torch.cat([x, x])[len(x):]"), "metadata", {}),
    "aliasing": (planted("x.view_as(x)"), "aliasing", {}),
    "shares memory with args[0] for real": (planted("x.clone()", real="x.view_as(x)"), "aliasing", {}),
    "shares memory with outputs[0] for real": (
        planted("(x.clone(), x.clone())", "(y := x * 2, y[:])", schema="(Tensor x) -> (Tensor, Tensor)"),
        "aliasing",
        {},
    ),
    "undeclared mutation": (planted("x.clone()", real="x.add_(1) * 2"), "mutation", {}),
    "conj bit": (planted("x.clone()", "(x * 2).conj()", COMPLEX), "metadata", {}),
    "neg bit": (planted("x.clone()", "(x * 2)._neg_view()"), "metadata", {}),
    "structure": (planted("[x.clone()]", "[x * 2, x * 3]", schema="(Tensor x) -> Tensor[]"), "metadata", {}),
    "only on fake tensors": (planted("1 / 0"), "error", {}),
    "only on real tensors": (planted("x.clone()", real="x.view(7, 7)"), "missing_error", {}),
    'register_fake("demo::op")': (planted(None), "error", {}),
    "specialises on": (planted("x.new_empty([int(n) for n in x.shape])"), "metadata", {"dynamic": True}),
    "guards on": (planted("x.clone() if x.shape[1] > 2 else x + 1"), "metadata", {"dynamic": True}),
    "dtype of": (
        planted("x.new_empty(torch.library.get_ctx().new_dynamic_size(), 2)", real="x.nonzero()"),
        "metadata",
        {},
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_fake_is_named_and_minified(user, words):
    source, kind, options = WRONG[words]
    report = user.check(source, fake=True, **options)
    (finding,) = [finding for finding in report.findings if finding.stage == "fake"]
    assert (finding.op, finding.kind) == ("demo.op", kind)
    assert words in finding.message
    assert finding.inputs[0].endswith("[3, 4] stride [4, 1] cpu")
    assert "torch.ops.demo.op(x.sin())" in finding.source.code
    small = user.minify(source, fake=True, match="demo.op: ", **options)
    assert (small.verdict.signature, small.reduction.after["ops"]) == (finding.signature, 1)
    assert finding.signature in [again.signature for again in user.check_file("out/repro.py", fake=True).findings]


@pytest.mark.parametrize(
    "source",
    [
        planted("torch.empty_like(x)"),
        planted("x.new_empty(x.shape[1], 1).t()", real="x.sum(0, keepdim=True)"),
        planted("x.view_as(x)", "x.view_as(x)", schema="(Tensor(a) x) -> Tensor(a)"),
        planted("x.clone()", "x.add_(1) * 2", schema="(Tensor(a!) x) -> Tensor"),
        planted("(torch._check(x.shape[1] == 4), x.clone())[1]"),
        planted("x[:2].clone() if x.shape[0] > 2 else x.clone()", real="x[:2] * 2"),
        planted("x.new_empty(x.shape[0], 2)", real="x @ torch.ones(4, 2)"),
    ],
    ids=["plain", "size 1", "declared view", "declared mutation", "checked size", "needed guard", "fixed size"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_right_fake_raises_no_alarm(user, source, dynamic):
    report = user.check(source, fake=True, dynamic=dynamic)
    assert (report.findings, statuses(report)["fake"]) == ([], "ok")


@pytest.mark.parametrize(
    "body",
    [
        "F.scaled_dot_product_attention(x, x, x)",
        "F.interpolate(x, scale_factor=2.0)",
        "F.pad(x, (1, 1, 1, 1), mode='reflect')",
        "x @ x.mT",
    ],
)
def test_an_op_whose_cpp_takes_no_symbolic_sizes_raises_no_alarm(user, body):
    source = f"""
        import torch.nn.functional as F
        with torch.inference_mode():  # in which a composite op arrives whole
            torch.compile(lambda x: {body}, dynamic=True)(torch.randn(2, 3, 4, 8))
    """
    report = user.check(source, fake=True)
    assert (report.findings, statuses(report)["fake"]) == ([], "ok")


def test_every_mismatch_is_reported_and_no_later_op_is_blamed(user):
    source = planted("x.t().contiguous().t().double()", body="torch.ops.demo.outer(x).view(-1)")
    source += 'library.define("outer(Tensor x) -> Tensor")\n'
    source += 'library.impl("outer", lambda x: torch.ops.demo.op(x).cos(), "CompositeImplicitAutograd")'
    findings = user.check(source, fake=True).findings
    assert [(finding.op, finding.real, finding.fake) for finding in findings] == [
        ("demo.op", "torch.float32", "torch.float64"),
        ("demo.op", "(4, 1)", "(1, 3)"),
    ]


def test_a_backward_mismatch_points_at_the_forward_line(user):
    report = user.check(
        planted("x.half()", body="Twice.apply(x).cos()")
        + "class Twice(torch.autograd.Function):\n"
        + "    forward = staticmethod(lambda ctx, x: x * 2)\n"
        + "    backward = staticmethod(lambda ctx, gradient: torch.ops.demo.op(gradient))\n",
        fake=True,
        backward=True,
    )
    assert (report.verdict.op, report.verdict.phase) == ("demo.op", "backward")


def test_an_error_about_values_is_not_expected_of_a_fake(user):
    report = user.check("model, inputs = torch.gather, [torch.ones(2), 0, torch.tensor([5])]", fake=True)
    assert [finding.label for finding in report.findings] == ["eager/error"]


def test_data_dependent_by_design(user):
    fake = "x.new_empty(torch.library.get_ctx().new_dynamic_size(), 2, dtype=torch.long)"
    report = user.check(planted(fake, real="x.nonzero()"), fake=True)
    assert (report.findings, statuses(report)["fake"]) == ([], "unsupported")
    assert "demo.op depends on data" in report.stages[1].message


def test_a_fallback_kernel_is_told_and_can_be_forbidden(user):
    source = "model, inputs = (lambda x: torch.geqrf(x.sin())), [torch.randn(3, 3)]"
    report = user.check(source, fake=True)
    assert (report.verdict, report.stages[1].message) == (None, "aten.geqrf works only through a fallback kernel")
    assert user.minify(source, fake=True, fallback_kernels=False).verdict.op == "aten.geqrf"


def test_a_cuda_graph_is_propagated_without_a_gpu(user):
    if user.pool.fork_server(()).has_gpu:
        pytest.skip("needs a machine without CUDA")
    graph = 'def forward(self, x: "f32[2, 3][3, 1]cuda:0"):\n    y = torch.ops.aten.%s\n    return (y,)'
    report = user.check_file(user.write(graph % "tanh.default(x)"), fake=True)
    assert (report.compared, statuses(report)["eager"]) == (False, "skipped")
    assert "nothing real was compared" in str(report) and "no divergence" not in str(report)
    with pytest.raises(CannotTest, match="no CUDA device"):
        user.check_file(user.write(graph % "mm.default(x, x)"), fake=True)


def test_mixed_devices(user, needs_cuda):
    source = planted("x.cuda()", body="torch.ops.demo.op(x) * torch.ones(2, device='cuda')", x="torch.tensor(2.0)")
    assert [(f.op, f.real, f.fake) for f in user.check(source, fake=True).findings] == [("demo.op", "cpu", "cuda:0")]


def test_an_op_is_not_blamed_for_arguments_that_cannot_be_made_fake(monkeypatch):
    monkeypatch.setattr(compat.fakes, "to_fakes", lambda *_: 1 / 0)
    checked = OperatorCheck(torch.mul, (torch.ones(2), 3), {}, Rules(), in_backward=False).run()
    assert (checked.divergences, checked.unsupported) == ([], "the arguments of aten.mul cannot be made fake")
